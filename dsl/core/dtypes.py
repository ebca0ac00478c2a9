"""Element types as the compiler sees them: a name and a width, with no tie to torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    is_float: bool

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


BOOL = DType("bool", 8, False)
I32 = DType("i32", 32, False)
I64 = DType("i64", 64, False)
F32 = DType("f32", 32, True)
F16 = DType("f16", 16, True)
BF16 = DType("bf16", 16, True)
E4M3 = DType("e4m3", 8, True)
UE4M3 = DType("ue4m3", 8, True)  # e4m3 whose sign bit is ignored: the scale of NVFP4
E4M3_FNUZ = DType("e4m3fnuz", 8, True)
E5M2 = DType("e5m2", 8, True)
E5M2_FNUZ = DType("e5m2fnuz", 8, True)
E8M0 = DType("e8m0", 8, True)
E2M1 = DType("e2m1", 4, True)
I4 = DType("i4", 4, False)
U4 = DType("u4", 4, False)
I8 = DType("i8", 8, False)
U8 = DType("u8", 8, False)
I16 = DType("i16", 16, False)
U16 = DType("u16", 16, False)
U32 = DType("u32", 32, False)
B8 = DType("b8", 8, False)  # a bool in memory: an unsigned byte, which is true unless it is zero
# Integers that are only loaded and stored, and the dtype of the tiles that an author sees of each.
MEMORY_TYPES = {I4: I32, U4: I32, I8: I32, U8: I32, I16: I32, U16: I32, U32: I64, B8: BOOL}


def is_signed(dtype: DType) -> bool:
    """Of an integer type."""
    return dtype.name.startswith("i")


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the largest value."""
    least = -(1 << dtype.bits - 1) * is_signed(dtype)
    return least, least + (1 << dtype.bits) - 1


def sum_type(dtype: DType) -> DType:
    """In which a matrix unit adds up products of these."""
    return F32 if dtype.is_float else I32


def total_type(dtype: DType) -> DType:
    """That in which elements are joined."""
    return F32 if dtype.is_float else dtype


def register_type(dtype: DType) -> DType:
    return dtype if dtype in (BOOL, F32, I64) else I32


def elements_a_word(dtype: DType) -> int:
    return 32 // dtype.bits if register_type(dtype) != dtype else 1
