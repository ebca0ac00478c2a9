description: One step of decoding with shared heads, from a cache of bf16, e4m3 or NVFP4 in pages that are dealt at random.

tilewright:
  format: 1
  # As for attention.
  rtol: 0.004
  atol: 0.008

tests:
  - {"batch": 3, "tokens": 70, "heads": 8, "key_heads": 2, "depth": 64, "page": 16, "cache": "bf16", "ragged": 1, "seed": 1}
  - {"batch": 3, "tokens": 200, "heads": 4, "key_heads": 1, "depth": 128, "page": 16, "cache": "fp8", "ragged": 1, "seed": 2}
  - {"batch": 3, "tokens": 300, "heads": 4, "key_heads": 1, "depth": 128, "page": 16, "cache": "nvfp4", "ragged": 1, "seed": 3}
  - {"batch": 5, "tokens": 1500, "heads": 32, "key_heads": 8, "depth": 128, "page": 16, "cache": "bf16", "ragged": 1, "seed": 4}

benchmarks:
  - {"batch": 64, "tokens": 4096, "heads": 32, "key_heads": 8, "depth": 128, "page": 16, "cache": "bf16", "seed": 1111}
  - {"batch": 64, "tokens": 4096, "heads": 32, "key_heads": 8, "depth": 128, "page": 16, "cache": "fp8", "seed": 1111}
  - {"batch": 64, "tokens": 4096, "heads": 32, "key_heads": 8, "depth": 128, "page": 16, "cache": "nvfp4", "seed": 1111}
