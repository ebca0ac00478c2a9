description: A dense e4m3 product with fp32 scales by block, as in DeepSeek-V3, to bf16.

tilewright:
  format: 1
  # As for fp8_gemm.
  rtol: 0.004
  atol: 0.003

tests:
  - {"m": 67, "n": 131, "k": 203, "seed": 1}
  - {"m": 256, "n": 256, "k": 512, "seed": 2}
  - {"m": 777, "n": 1000, "k": 1040, "seed": 3}

benchmarks:
  - {"m": 4096, "n": 4096, "k": 4096, "seed": 1111}
  - {"m": 8192, "n": 8192, "k": 8192, "seed": 1111}
  # DeepSeek-V3's layers.
  - {"m": 64, "n": 7168, "k": 16384, "seed": 1111}
  - {"m": 128, "n": 7168, "k": 16384, "seed": 1111}
  - {"m": 4096, "n": 7168, "k": 16384, "seed": 1111}
  - {"m": 64, "n": 4096, "k": 7168, "seed": 1111}
  - {"m": 128, "n": 4096, "k": 7168, "seed": 1111}
  - {"m": 4096, "n": 4096, "k": 7168, "seed": 1111}
  - {"m": 64, "n": 2112, "k": 7168, "seed": 1111}
  - {"m": 128, "n": 2112, "k": 7168, "seed": 1111}
  - {"m": 4096, "n": 2112, "k": 7168, "seed": 1111}
