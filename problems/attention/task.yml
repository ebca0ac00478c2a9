description: Softmax attention in bf16, with the probabilities rounded to bf16 for the second product.

tilewright:
  format: 1
  # Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  # So does rounding a probability. That costs at most 2^-8 of the weighted mean of |v|, which is about 2 at worst
  # in a row with few keys; in one with many, the errors cancel.
  atol: 0.008

tests:
  - {"heads": 1, "length": 1, "depth": 64, "causal": 0, "seed": 1}
  - {"heads": 2, "length": 128, "depth": 64, "causal": 0, "seed": 2}
  - {"heads": 1, "length": 200, "depth": 128, "causal": 0, "seed": 3}
  - {"heads": 2, "length": 200, "depth": 64, "causal": 1, "seed": 4}
  - {"heads": 3, "length": 1000, "depth": 128, "causal": 1, "seed": 5}
  - {"heads": 4, "length": 4096, "depth": 128, "causal": 0, "seed": 6}
  - {"batch": 2, "heads": 4, "key_heads": 2, "length": 150, "depth": 128, "causal": 1, "lse": 1, "seed": 7}
  - {"heads": 1, "length": 300, "depth": 256, "causal": 1, "seed": 8}
  - {"heads": 2, "length": 700, "depth": 128, "causal": 1, "window": 200, "seed": 9}
  - {"heads": 2, "length": [130, 0, 1, 300, 64], "depth": 128, "causal": 1, "lse": 1, "seed": 10}

benchmarks:
  - {"heads": 32, "length": 4096, "depth": 128, "causal": 0, "seed": 1111}
  - {"batch": 4, "heads": 32, "key_heads": 8, "length": 4096, "depth": 128, "causal": 1, "lse": 1, "seed": 1111}
  - {"heads": 16, "length": 8192, "depth": 64, "causal": 0, "seed": 1111}
  - {"heads": 16, "length": 8192, "depth": 256, "causal": 1, "seed": 1111}
  - {"heads": 16, "length": 8192, "depth": 128, "causal": 1, "window": 1024, "seed": 1111}
  - {"heads": 16, "length": [1000, 64, 4096, 333, 2048, 3000, 512, 1500], "depth": 128, "causal": 1, "seed": 1111}
