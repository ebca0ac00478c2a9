description: The backward pass of layer norm over bf16 rows, with fp32 gradients of the weight and the bias.

tilewright:
  format: 1
  # Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  # The sums over rows reach about 500, and are taken in fp32 in any order.
  atol: 0.001

tests:
  - {"m": 2, "n": 8, "seed": 1}
  - {"m": 37, "n": 203, "seed": 2}
  - {"m": 128, "n": 1024, "seed": 3}
  - {"m": 1000, "n": 5120, "seed": 4}
  - {"m": 20000, "n": 64, "seed": 5}

benchmarks:
  - {"m": 16384, "n": 4096, "seed": 1111}
