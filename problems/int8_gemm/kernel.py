"""c = a @ b.T from int8 to bf16, with an fp32 scale for each row of a and of b."""

import torch

import tilewright as tw


@tw.kernel
def scaled_matmul(a: tw.Tensor, a_scale: tw.Tensor, b: tw.Tensor, b_scale: tw.Tensor, c: tw.Tensor) -> None:
    for m, n in tw.grid(*c.shape):
        acc = tw.full(m, n, value=0)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc * a_scale[m][:, None] * b_scale[n][None, :]


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    a, a_scale, b, b_scale, c = data
    scaled_matmul(a, a_scale, b, b_scale, c)
    return c
