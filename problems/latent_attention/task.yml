description: One step of decoding from a latent cache of bf16, in pages that are dealt at random.

tilewright:
  format: 1
  # As for attention.
  rtol: 0.004
  atol: 0.008

tests:
  - {"batch": 3, "tokens": 100, "heads": 16, "page": 64, "ragged": 1, "seed": 1}
  - {"batch": 2, "tokens": 300, "heads": 16, "page": 64, "ragged": 1, "seed": 2}
  - {"batch": 5, "tokens": 1500, "heads": 128, "page": 64, "ragged": 1, "seed": 3}

benchmarks:
  - {"batch": 64, "tokens": 4096, "heads": 16, "page": 64, "seed": 1111}
  - {"batch": 64, "tokens": 4096, "heads": 128, "page": 64, "seed": 1111}
