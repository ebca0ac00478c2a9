description: bf16 activations by 4-bit weights with zero points, which nothing has repacked.

tilewright:
  format: 1
  # Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  # As for bf16_gemm. Weights that were rounded to bf16 would be off by up to about 0.007, and fail.
  atol: 0.001

tests:
  - {"m": 1, "n": 200, "k": 256, "seed": 1}
  - {"m": 16, "n": 256, "k": 1024, "seed": 2}
  - {"m": 37, "n": 150, "k": 416, "seed": 3}
  - {"m": 128, "n": 4096, "k": 7168, "seed": 4}

benchmarks:
  - {"m": 16, "n": 8192, "k": 8192, "seed": 1111}
