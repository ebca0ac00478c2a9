"""c = a @ b.T in bf16, where b is 4-bit weights with a scale and a zero point for each 128."""

import torch

import tilewright as tw

UINT4 = tw.Format(torch.uint4, torch.bfloat16, block=(1, 128))  # type: ignore[attr-defined]


@tw.kernel
def matmul(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    for m, n in tw.grid(*c.shape):
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    a, codes, scales, zeros, c = data
    matmul(a, tw.Scaled(codes, scales, UINT4, zeros=zeros), c)
    return c
