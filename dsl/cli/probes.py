"""Small kernels that between them use what a target has, each with a reference, for `doctor --report`.

The matmuls come from the target's data: one for each kind of matrix instruction, and one for each decoder.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import tilewright as tw
from tilewright.core.dtypes import BF16, BOOL, E2M1, E4M3, E8M0, F16, I32, UE4M3, DType, integer_range, is_signed
from tilewright.core.formats import TORCH_DTYPES
from tilewright.targets import Target

_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SHAPE = 72, 136, 1024  # with edges, and enough of K to go round a ring


class Probe(NamedTuple):
    run: Callable[[torch.device], tuple[torch.Tensor, torch.Tensor]]  # gives the result and the right one
    most_error: float

    def error(self, device: torch.device) -> float:
        """The largest difference over the largest right value. It is NaN if any result is."""
        torch.manual_seed(0)
        got, want = (x.cpu().double() for x in self.run(device))
        return float((got - want).abs().max() / want.abs().max())


class _Operand(NamedTuple):
    element: DType
    scale: DType | None = None
    block: int = 1

    def __str__(self) -> str:
        return f"{self.element} with {self.scale} scales" if self.scale else str(self.element)

    def draw(self, rows: int, k: int) -> tuple[torch.Tensor | tw.Scaled, torch.Tensor]:
        """Also gives its values, which are found without tilewright."""
        element = TORCH_DTYPES[self.element]
        if self.element == E2M1:
            codes = torch.randint(16, (rows, k))
            values = torch.tensor([*_E2M1_VALUES, *(-x for x in _E2M1_VALUES)])[codes]
        elif self.element.is_float:
            values = codes = torch.randn(rows, k).to(element)
        else:
            least, most = integer_range(self.element)
            values = codes = torch.randint(least, most + 1, (rows, k))
        if self.element.bits == 4:
            data = (codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4).to(torch.uint8)
        else:
            data = codes.to(element)
        if self.scale is None:
            return data, values.double()
        scale = TORCH_DTYPES[E4M3 if self.scale == UE4M3 else self.scale]
        scales = torch.rand(rows, k // self.block).add(0.25).to(scale)
        zeros = None if self.element.is_float or is_signed(self.element) else 1 << self.element.bits - 1
        scaled = tw.Scaled(data, scales, tw.Format(element, scales.dtype, (1, self.block)), zeros=zeros)
        return scaled, (values.double() - (zeros or 0)) * scales.double().repeat_interleave(self.block, 1)


@tw.kernel
def _matmul(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    for m, n in tw.grid(*c.shape):
        acc = tw.full(m, n, value=0.0 if c.dtype.is_floating_point else 0)
        for k in tw.loop(a.shape[1]):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


@tw.kernel
def _row_sums(x: tw.Tensor, sums: tw.Tensor) -> None:
    for m in tw.grid(x.shape[0]):
        total = tw.zeros(m)
        for n in tw.loop(x.shape[1]):
            total += x[m, n].sum(1)
        sums[m] = total


def _multiply(a: _Operand, b: _Operand, shape: tuple[int, int, int], device: torch.device) -> Any:
    m, n, k = shape
    (left, left_values), (right, right_values) = a.draw(m, k), b.draw(n, k)
    c = torch.full((m, n), torch.nan) if a.element.is_float else torch.full((m, n), -1, dtype=torch.int32)
    _matmul(left.to(device), right.to(device), c := c.to(device))
    return c, left_values @ right_values.T


def _reduce(device: torch.device) -> Any:
    x = torch.randn(5, 100_000)
    _row_sums(x.to(device), sums := torch.full((5,), torch.nan).to(device))
    return sums, x.double().sum(1)


def _cast(form: tw.Format, device: torch.device) -> Any:
    """A cast's bytes are the same everywhere, so the interpreter's are the reference."""
    x = torch.randn(130, 512).bfloat16()
    casts: list[Any] = [tw.ops.quantize(own, form) for own in (x.to(device), x)]
    return [torch.cat([q.data.view(torch.uint8), q.scales.view(torch.uint8)], 1) for q in casts]


def _attend(device: torch.device) -> Any:
    q, k, v = torch.randn(3, 1, 2, 300, 64).bfloat16()
    want = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    return tw.ops.attention(q.to(device), k.to(device), v.to(device), causal=True), want


def list_probes(target: Target) -> dict[str, Probe]:
    def matmul(a: _Operand, b: _Operand, shape: tuple[int, int, int] = _SHAPE) -> Probe:
        # The bound allows for the short sums of NVIDIA's FP8 instructions.
        return Probe(partial(_multiply, a, b, shape), 2e-3 if a.element.is_float else 0)

    probes = {
        "cast to MXFP8": Probe(partial(_cast, tw.MXFP8), 0),
        "cast to NVFP4": Probe(partial(_cast, tw.NVFP4), 0),
        "sums of rows": Probe(_reduce, 1e-4),
    }
    for dtypes, scaling in dict.fromkeys(instruction.kind for instruction in target.instructions):
        a, b = (_Operand(dtype, *scaling or ()) for dtype in dtypes)
        probes[f"matmul of {a} by {b}"] = matmul(a, b)
    for decoder in target.decoders:
        scale = {BOOL: None, I32: F16}.get(decoder.scale, decoder.scale)
        a, b = _Operand(decoder.dtype), _Operand(decoder.element, scale, {E8M0: 32, F16: 128}.get(scale or BOOL, 16))
        probes[f"matmul of {a} by {b}"] = matmul(a, b)
    probes["matmul of many tiles"] = matmul(_Operand(BF16), _Operand(BF16), (2048, 4096, 256))
    probes["causal attention"] = Probe(_attend, 2e-2)
    return probes
