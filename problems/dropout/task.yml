description: Dropout of bf16, with random numbers from Philox.

tilewright:
  format: 1
  # Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  atol: 0

tests:
  - {"m": 1, "n": 1, "seed": 1}
  - {"m": 37, "n": 203, "seed": 2}
  - {"m": 128, "n": 1024, "seed": 3}
  - {"m": 3, "n": 70001, "seed": 4}

benchmarks:
  - {"m": 8192, "n": 8192, "seed": 1111}
