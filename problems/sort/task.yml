description: A stable sort of fp32 rows, with int64 indices.

tilewright:
  format: 1
  rtol: 0
  atol: 0

tests:
  - {"m": 3, "n": 1, "seed": 1}
  - {"m": 37, "n": 203, "seed": 2}
  - {"m": 128, "n": 1024, "seed": 3}
  - {"m": 5, "n": 5000, "seed": 4}

benchmarks:
  - {"m": 4096, "n": 1024, "seed": 1111}
