description: A dense int8 product with fp32 scales by row, to bf16.

tilewright:
  format: 1
  # The sum is exact. Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  atol: 0

tests:
  - {"m": 1, "n": 16, "k": 32, "seed": 1}
  - {"m": 256, "n": 256, "k": 512, "seed": 2}
  - {"m": 67, "n": 131, "k": 203, "seed": 3}
  - {"m": 16, "n": 128, "k": 16384, "seed": 4}
  - {"m": 4096, "n": 4096, "k": 4096, "seed": 5}

benchmarks:
  - {"m": 4096, "n": 4096, "k": 4096, "seed": 1111}
