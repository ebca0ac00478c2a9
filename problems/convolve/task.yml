description: A 3 x 3 convolution in bf16, channels last, summed in fp32.

tilewright:
  format: 1
  # Rounding to bf16 moves a value by up to 2^-8 of itself.
  rtol: 0.004
  # Hopper truncates the running sum once in 16 products: 9 c / 16 steps of 2^-23 of a sum that stays below 8.
  # That is 3e-4 at c = 512.
  atol: 0.0003

tests:
  - {"b": 1, "h": 1, "w": 1, "c": 8, "f": 8, "seed": 1}
  - {"b": 1, "h": 7, "w": 9, "c": 40, "f": 24, "seed": 2}
  - {"b": 1, "h": 5, "w": 4, "c": 3, "f": 13, "seed": 3}
  - {"b": 5, "h": 45, "w": 61, "c": 136, "f": 200, "seed": 4}
  - {"b": 32, "h": 28, "w": 28, "c": 512, "f": 512, "seed": 5}

benchmarks:
  - {"b": 32, "h": 56, "w": 56, "c": 256, "f": 256, "seed": 1111}
