"""What several test folders share: kernels, operands, references, and calls with their checks."""
