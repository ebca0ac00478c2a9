description: A mixture of experts with bf16 tokens and MXFP4 weights, at the shapes of moe_mxfp4.

tilewright:
  format: 1
  # The hidden values, each expert's results and their sum are rounded to bf16, each by up to 2^-8 of itself.
  rtol: 0.008
  atol: 0.012

tests:
  - {"tokens": 5, "hidden": 256, "width": 96, "experts": 4, "top_k": 2, "seed": 1}
  - {"tokens": 77, "hidden": 2880, "width": 2880, "experts": 32, "top_k": 4, "seed": 2}

benchmarks:
  - {"tokens": 16, "hidden": 7168, "width": 256, "experts": 256, "top_k": 8, "seed": 9371}
  - {"tokens": 128, "hidden": 7168, "width": 256, "experts": 256, "top_k": 8, "seed": 2291}
  - {"tokens": 512, "hidden": 7168, "width": 256, "experts": 256, "top_k": 8, "seed": 81934}
  - {"tokens": 16, "hidden": 7168, "width": 512, "experts": 32, "top_k": 8, "seed": 2291}
  - {"tokens": 128, "hidden": 7168, "width": 512, "experts": 32, "top_k": 8, "seed": 81934}
  - {"tokens": 512, "hidden": 7168, "width": 512, "experts": 32, "top_k": 8, "seed": 81934}
  - {"tokens": 512, "hidden": 7168, "width": 2048, "experts": 32, "top_k": 8, "seed": 81934}
