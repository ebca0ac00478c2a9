"""Takes a call of a kernel to a launch, through every other stage, and remembers the way for the next call."""
