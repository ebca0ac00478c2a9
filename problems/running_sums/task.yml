description: Running sums along fp32 rows.

tilewright:
  format: 1
  rtol: 0
  # Partial sums reach about 500, where fp32's step is 3e-5, and some twenty roundings lie behind each result.
  atol: 0.0003

tests:
  - {"m": 1, "n": 1, "seed": 1}
  - {"m": 37, "n": 203, "seed": 2}
  - {"m": 128, "n": 1024, "seed": 3}
  - {"m": 5, "n": 20001, "seed": 4}

benchmarks:
  - {"m": 8192, "n": 8192, "seed": 1111}
