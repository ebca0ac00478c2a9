"""The dtypes and formats that are drawn, and how large their random values are."""

import torch

import tilewright as tw
from tests.fuzz.arguments import MAGNITUDE_BITS

F32, F16, BF16, I32, I64, BOOL = torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool
E4M3, E5M2, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2
FP8 = (E4M3, torch.float8_e4m3fnuz, E5M2, torch.float8_e5m2fnuz)
BYTES = (torch.int8, torch.uint8)
INTEGERS = (*BYTES, torch.int16, torch.uint16, I32, torch.uint32, I64)
DTYPES = (F32, F16, BF16, *FP8, *INTEGERS, BOOL)

FORMATS = {
    "NVFP4": tw.NVFP4,
    "MXFP4": tw.MXFP4,
    "MXFP8": tw.MXFP8,
    "ROW_SCALED": tw.Format(E4M3, F32, block=(1, 128)),
    "BLOCK_SCALED": tw.Format(E4M3, F32, block=(128, 128)),
    "UINT4": tw.Format(torch.uint4, F16, block=(1, 128)),
    "INT8": tw.Format(torch.int8, F32, block=(1, 64)),
}
RARE_FORMATS = {
    "NVFP4_SQUARE": tw.NVFP4.replace(amax_rows=16),
    "MXFP4_EVEN": tw.MXFP4.replace(rule="even"),
    "MXFP8_E5M2": tw.MXFP8.replace(element=E5M2, rule="floor"),
    "MXFP8_FNUZ": tw.MXFP8.replace(element=torch.float8_e4m3fnuz),
    "HALF_SCALED": tw.Format(FP4, F16, block=(2, 8)),
    "INT4": tw.Format(torch.int4, BF16, block=(1, 32)),
    "UINT8": tw.Format(torch.uint8, F16, block=(1, 16)),
}
NAMED_FORMATS = FORMATS | RARE_FORMATS  # a kernel's text may use these names

_ELEMENT_EXPONENTS = {FP4: 1, BOOL: 0, F32: 0, F16: 0, BF16: 0, **dict(zip(FP8, (7, 6, 13, 12))), **MAGNITUDE_BITS}
_ELEMENT_EXPONENTS |= {torch.int4: 4, torch.uint4: 4}
_SCALE_EXPONENTS = {E4M3: 7, torch.float8_e8m0fnu: 18, F32: 7, F16: 7, BF16: 7}


def exponent_of(kind):
    """The base-2 logarithm of a typical value of a `Random` that isn't wild."""
    if isinstance(kind, tw.Format):
        return _ELEMENT_EXPONENTS[kind.element] + _SCALE_EXPONENTS[kind.scale]
    return _ELEMENT_EXPONENTS[kind]


def name_of(kind):
    names = {form: name for name, form in NAMED_FORMATS.items()}
    return names.get(kind, "another format") if isinstance(kind, tw.Format) else str(kind).removeprefix("torch.")


def draw_format(draft):
    return draft.pick(*(RARE_FORMATS if draft.chance(0.25) else FORMATS).values())
