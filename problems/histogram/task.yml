description: A histogram of bytes.

tilewright:
  format: 1
  rtol: 0
  atol: 0
  # bincount waits for the device, so no graph can hold it.
  clock: queue

tests:
  - {"n": 1, "same": 0, "seed": 1}
  - {"n": 1001, "same": 0, "seed": 2}
  - {"n": 70000, "same": 90, "seed": 3}
  - {"n": 16777221, "same": 10, "seed": 4}

benchmarks:
  - {"n": 33554432, "same": 0, "seed": 1111}
  - {"n": 33554432, "same": 90, "seed": 1111}
