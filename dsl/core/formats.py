"""Number formats as values, and the torch dtypes that tilewright knows.

A format says how a `Scaled` tensor's bytes are read: `Format(torch.float8_e4m3fn, torch.float32, block=(128, 128))`
is FP8 with an fp32 scale for each 128 x 128 block. The compiler knows no format by name.
"""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch

from tilewright.core import dtypes
from tilewright.core.errors import ArgumentError
from tilewright.core.locations import author_line

INT4, UINT4 = torch.int4, torch.uint4  # type: ignore[attr-defined]
DTYPES = {
    torch.bool: dtypes.B8,
    INT4: dtypes.I4,
    UINT4: dtypes.U4,
    torch.int8: dtypes.I8,
    torch.uint8: dtypes.U8,
    torch.int16: dtypes.I16,
    torch.uint16: dtypes.U16,
    torch.uint32: dtypes.U32,
    torch.int32: dtypes.I32,
    torch.int64: dtypes.I64,
    torch.float32: dtypes.F32,
    torch.float16: dtypes.F16,
    torch.bfloat16: dtypes.BF16,
    torch.float8_e4m3fn: dtypes.E4M3,
    torch.float8_e4m3fnuz: dtypes.E4M3_FNUZ,
    torch.float8_e5m2: dtypes.E5M2,
    torch.float8_e5m2fnuz: dtypes.E5M2_FNUZ,
    torch.float8_e8m0fnu: dtypes.E8M0,
    torch.float4_e2m1fn_x2: dtypes.E2M1,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()} | {dtypes.BOOL: torch.bool}
INTEGERS_BY_BYTES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # to view any tensor's bits
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, *FP8)
PLAIN = (
    *_FLOATS,
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.bool,
)
UNSIGNED = (UINT4, torch.uint8)
INTEGERS = (INT4, torch.int8, *UNSIGNED)
_ELEMENTS = (*FP8, torch.float4_e2m1fn_x2, *INTEGERS)
_SCALES = (*_FLOATS, torch.float8_e8m0fnu)
_RULES = ("up", "floor", "even")
# A block that covers any extent. A matmul moves a scale out of its accumulation only if the block is a power of two.
WHOLE = 2**30


class Range(NamedTuple):
    largest: float
    least_normal: float
    mantissa_bits: int


RANGES = {
    dtypes.F32: Range((2 - 2.0**-23) * 2.0**127, 2.0**-126, 23),
    dtypes.BF16: Range((2 - 2.0**-7) * 2.0**127, 2.0**-126, 7),
    dtypes.F16: Range(65504.0, 2.0**-14, 10),
    dtypes.E4M3: Range(448.0, 2.0**-6, 3),
    dtypes.UE4M3: Range(448.0, 2.0**-6, 3),
    dtypes.E4M3_FNUZ: Range(240.0, 2.0**-7, 3),
    dtypes.E5M2: Range(57344.0, 2.0**-14, 2),
    dtypes.E5M2_FNUZ: Range(57344.0, 2.0**-15, 2),
    dtypes.E2M1: Range(6.0, 1.0, 1),
}


def refuse(fact: str, remedy: str) -> NoReturn:
    raise ArgumentError(fact, remedy, author_line())


def one_of(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


@dataclasses.dataclass(frozen=True)
class Format:
    """Elements of one dtype, of which each `block` shares a scale of another.

    The block's last entry runs along the tensor's `axis`, and its first along the other of the last two dimensions.
    The rest matters only to quantizing: `rule` chooses an e8m0 scale, and `amax_rows` rows are given equal scales.
    """

    element: torch.dtype
    scale: torch.dtype
    block: tuple[int, int] = (1, 16)
    rule: str = "up"
    amax_rows: int = 1

    def __post_init__(self) -> None:
        for field, dtype, legal in ("element", self.element, _ELEMENTS), ("scale", self.scale, _SCALES):
            if dtype not in legal:
                refuse(f"A format's {field} can't be {dtype!r}.", f"Use {one_of(legal)}.")
        block = tuple(self.block) if isinstance(self.block, tuple | list) else ()
        if len(block) != 2 or not all(type(extent) is int and extent > 0 for extent in block):
            refuse(f"A format's block can't be {self.block!r}.", "Give two positive integers, such as (1, 32).")
        object.__setattr__(self, "block", block)
        if self.rule not in _RULES:
            refuse(f"There is no rule {self.rule!r}.", f"Use {one_of(map(repr, _RULES))}.")
        if self.rule != "up" and self.scale != torch.float8_e8m0fnu:
            refuse(f"The rule {self.rule!r} chooses e8m0 scales, but these are {self.scale}.", "Leave the rule out.")
        if type(self.amax_rows) is not int or self.amax_rows < 1 or (self.amax_rows > 1 and block[0] > 1):
            fact = f"A format with blocks of {block} can't have amax_rows={self.amax_rows!r}."
            refuse(fact, "Give a positive integer, and blocks of one row.")

    def replace(self, **changes: Any) -> "Format":
        """This format with some fields changed."""
        if unknown := changes.keys() - vars(self):
            refuse(f"A format has no {one_of(sorted(unknown))}.", f"Set {one_of(vars(self))}.")
        return Format(**vars(self) | changes)


def scale_dtype(form: Format) -> dtypes.DType:
    """Blackwell's matrix unit has no sign for FP4's e4m3 scales, so no target gives them one."""
    scale = DTYPES[form.scale]
    return dtypes.UE4M3 if (DTYPES[form.element], scale) == (dtypes.E2M1, dtypes.E4M3) else scale


def amax_range(form: Format) -> float:
    """What a tensor's `amax` is mapped to: the largest code, counted from the middle one, times the largest scale."""
    element = DTYPES[form.element]
    largest = RANGES[element].largest if element.is_float else 2.0 ** (element.bits - 1) - 1
    return largest * RANGES[DTYPES[form.scale]].largest


def fp8_dtype(arch_or_device: str | torch.device | int) -> torch.dtype:
    """The e4m3 of a chip: fnuz on gfx90a and gfx94x, and OCP's elsewhere. It takes "gfx942:sramecc+:xnack-" too."""
    arch = arch_or_device
    if not (isinstance(arch, str) and re.fullmatch(r"sm_\d+[af]?|gfx[0-9a-f]{3,4}(:\w+[+-])*", arch)):
        try:
            device = torch.device(arch)
            is_amd = device.type == "cuda" and torch.version.hip
            arch = torch.cuda.get_device_properties(device).gcnArchName if is_amd else ""
        except (RuntimeError, TypeError, AssertionError) as error:
            fact = f"{arch_or_device!r} is neither an architecture nor a device of this machine."
            remedy = 'Pass a name such as "gfx942" or "sm_90a", or a device.'
            raise ArgumentError(fact, remedy, author_line()) from error
    return torch.float8_e4m3fnuz if arch.startswith(("gfx90a", "gfx94")) else torch.float8_e4m3fn


NVFP4 = Format(torch.float4_e2m1fn_x2, torch.float8_e4m3fn, block=(1, 16))
MXFP8 = Format(torch.float8_e4m3fn, torch.float8_e8m0fnu, block=(1, 32))
MXFP4 = Format(torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, block=(1, 32))
