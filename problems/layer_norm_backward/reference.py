"""The data is (x, grad, weight, mean, rstd, dx, dw, db). The matrices and the weight are bf16, and the rest fp32."""

import torch

Data = tuple[torch.Tensor, ...]


def generate_input(m: int, n: int, seed: int, device: torch.device | str) -> Data:
    torch.manual_seed(seed)
    x, grad, weight = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((m, n), (m, n), (n,)))
    # Rows differ in their means and sizes, so that a row given another's statistics is far off.
    x.add_(torch.randn(m, 1, device=device)).mul_(torch.empty(m, 1, device=device).uniform_(0, 4).exp2())
    variance, mean = torch.var_mean(x.float(), 1, correction=0)
    return x, grad, weight, mean, (variance + 1e-5).rsqrt(), torch.ones_like(x), mean.new_ones(n), mean.new_ones(n)


def outputs(data: Data) -> list[torch.Tensor]:
    return [*data[-3:]]


def _by_torch(data: Data) -> tuple[torch.Tensor, ...]:
    x, grad, weight, mean, rstd, *_ = data
    backward = torch.ops.aten.native_layer_norm_backward
    return tuple(backward(grad, x, weight.shape, mean[:, None], rstd[:, None], weight, weight, [True] * 3))


def ref_kernel(data: Data) -> tuple[torch.Tensor, ...]:
    return _by_torch(tuple(tensor.double() for tensor in data[:5]))


def work(m: int, n: int, seed: int) -> dict[str, int]:
    return {"bytes": 6 * m * n + 8 * m + 10 * n, "flops": 12 * m * n}


PEERS = {"PyTorch": (generate_input, _by_torch)}
