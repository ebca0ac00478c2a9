description: Softmax attention from e4m3 to bf16, with the probabilities rounded to e4m3 for the second product.

tilewright:
  format: 1
  # Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  # Rounding to e4m3 moves a probability by up to 2^-4 of itself. One term of a sum can reach about 8.
  atol: 0.5

tests:
  - {"heads": 1, "length": 3, "depth": 64, "seed": 1}
  - {"heads": 2, "length": 200, "depth": 128, "seed": 2}
  - {"heads": 3, "length": 1024, "depth": 128, "seed": 3}

benchmarks:
  - {"heads": 64, "length": 4096, "depth": 128, "seed": 1111}
