description: The backward pass of softmax attention in bf16, from the result and the log-sum-exp of its forward pass.

tilewright:
  format: 1
  # Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  # So does rounding each probability and each score's gradient. One term of a sum can reach about 10.
  atol: 0.04

tests:
  - {"heads": 1, "length": 3, "depth": 64, "causal": 0, "seed": 1}
  - {"heads": 2, "length": 200, "depth": 64, "causal": 1, "seed": 2}
  - {"heads": 1, "length": 200, "depth": 128, "causal": 0, "seed": 3}
  - {"heads": 3, "length": 1000, "depth": 128, "causal": 1, "seed": 4}

benchmarks:
  - {"heads": 64, "length": 4096, "depth": 128, "causal": 0, "seed": 1111}
