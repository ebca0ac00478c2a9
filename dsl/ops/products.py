"""`gemm`: the matmul of the NVFP4 recipe, for operands of any format.

Operands reach the kernel without their amaxes and single global scales. Those stay on the device and join
alpha there, in Transformer Engine's order: ((alpha * amax_a) * amax_b) * (1 / (range_a * range_b)).
"""

import torch

import tilewright as tw
from tilewright.core.formats import FP8, INTEGERS, amax_range
from tilewright.ops.activations import storable
from tilewright.ops.cast_kernels import convert, matrices
from tilewright.ops.custom import custom_op, refuse
from tilewright.scaled import _assemble
from tilewright.targets import TARGETS


def product(
    a: tw.Tensor,
    b: tw.Tensor,
    c: tw.Tensor,
    bias: tw.Tensor | None,
    factors: list[tw.Tensor],
    alpha: float,
    share: float,
    beta: float,
) -> None:
    for *batch, m, n in tw.grid(*matrices(c), *c.shape[-2:]):
        own = batch if len(b.shape) > 2 else []
        acc = tw.zeros(m, n)
        for k in tw.loop(a.shape[-1]):
            acc += a[*batch, m, k] @ b[*own, n, k].T
        scale = alpha
        for factor in factors:
            scale *= factor[0]
        acc *= scale * share
        if beta != 0:
            acc += beta * c[*batch, m, n]
        c[*batch, m, n] = storable(acc if bias is None else acc + bias[n][None, :], c)


free_matmul, fused_matmul = tw.kernel(product), tw.kernel(product)
for arch in TARGETS:
    fused_matmul.schedule(arch, prepass=())


@custom_op("tilewright::gemm", mutates=["c"])
def gemm(
    a: torch.Tensor | tw.Scaled,
    b: torch.Tensor | tw.Scaled,
    c: torch.Tensor | tw.Scaled,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: torch.Tensor | None = None,
    route: str | None = None,
) -> None:
    """c = alpha * a @ b.T + beta * c + bias. With a beta of zero, c isn't read.

    a and c may have leading dimensions, and b the same or none. `route` is "fused", which decodes inside the matmul,
    or "workspace", which first decodes to bf16 in memory. With none, the compiler chooses for each operand.
    """
    if route not in (None, "fused", "workspace"):
        refuse(f"There is no route {route!r}.", 'Use "fused" or "workspace", or leave it out.')
    if len(c.shape) < 2:
        refuse(f"c has shape {tuple(c.shape)}.", "Pass a matrix, or a stack of them.")
    operands, factors, ranges = [], [], 1.0
    for name, x in ("a", a), ("b", b):
        if isinstance(x, tw.Scaled):
            several, one = (x._global_scale, None) if x._global_strides() else (None, x._global_scale)
            factor = one if x._amax is None else x._amax
            if isinstance(factor, torch.Tensor):
                factors.append(factor.view(1))
            elif factor is not None:
                alpha = alpha * factor
            ranges *= 1 if x._amax is None else amax_range(x.format)
            x = _assemble((x.data, x.scales, several, None, None, x.zeros), x._description)
            x = _decoded(name, x) if route == "workspace" else x
        operands.append(x)
    kernel = fused_matmul if route == "fused" else free_matmul
    kernel(*operands, c, bias, factors, alpha, 1 / ranges, beta)


def _decoded(name: str, x: tw.Scaled) -> torch.Tensor:
    form = x.format
    is_short = form.scale == torch.float8_e8m0fnu or (form.scale in FP8 and form.element not in FP8)
    if x._global_strides():
        refuse(f"{name} has several global scales, which bf16 can't hold with its values.", "Leave the route out.")
    if not is_short or form.element in INTEGERS:
        refuse(f"bf16 can't hold the values of {name}, which is {form}.", "Leave the route out.")
    workspace = x.data.new_empty(x.shape, dtype=torch.bfloat16)
    convert(x, workspace)
    return workspace
