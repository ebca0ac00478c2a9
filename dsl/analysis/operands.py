"""The numbers that a matmul multiplies: where each operand comes from, and the type in which it is multiplied."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.analysis.default_layouts import packed_axis
from tilewright.core.dtypes import BF16, E2M1, E4M3_FNUZ, E8M0, F16, F32, I32, UE4M3, DType, integer_range
from tilewright.ir.hardware import Decoder, Kind, MatrixInstruction, Scaling
from tilewright.ir.ops import Cast, Dot, GlobalScale, Load
from tilewright.ir.planned_ops import Decode
from tilewright.ir.tile import Axis, Op, Value, alike
from tilewright.targets import Target

_DEEP = 2**10  # a multiple of every instruction's k
_LONGEST_EXACT_SUM = 256  # of products of bytes, that f32 holds


@dataclass(eq=False)
class Operand:
    value: Value  # without its global scale
    factors: list[Value]  # global scales, which apply after the sum
    axis: Axis | None  # its one axis besides the summed one and `segments`, if it has exactly one
    segments: tuple[Axis, ...]  # an axis that counts the segments of the summed one: more rows, for the same columns
    recipe: list[Op]  # the operations that compute it from loads, itself last; none if it needs more than loads
    hoistable: bool  # a launch of its own could compute all of it ahead
    dtype: DType = BF16  # in which it is multiplied
    scaling: Scaling | None = None  # where the instruction takes its codes and scales as they are
    is_turned: bool = False  # it lies in memory across K, where the instruction can't read it

    @cached_property
    def loads(self) -> list[Load]:
        return [op for op in self.recipe if isinstance(op, Load) and op.result.axes]

    @cached_property
    def names(self) -> list[str]:
        """The arguments that it reads."""
        return list(dict.fromkeys(op.tensor.name for op in self.loads))

    @property
    def is_load(self) -> bool:
        return bool(self.recipe) and isinstance(self.recipe[-1], Load)

    @cached_property
    def planes(self) -> list[Value]:
        """Its codes and scales, if it is a scaled tensor's tile; or, once those have been promoted, its zero points."""
        return self.recipe[-1].operands if self.recipe and isinstance(self.recipe[-1], Decode) else []

    @property
    def is_centered(self) -> bool:
        """Whether it is integer codes less their zero points."""
        return bool(self.planes) and self.planes[1].dtype == I32

    @property
    def _codes(self) -> Load:
        return next(op for op in self.loads if op.result is self.planes[0])

    @cached_property
    def exact_in(self) -> tuple[DType, ...]:
        """The 16-bit types that hold every value that it can have."""
        if self.is_centered:
            least, zeros = integer_range(self.planes[0].dtype)[0], self._codes.tensor.zeros
            return (F16, BF16) if (zeros if isinstance(zeros, int) else 255) - least <= 256 else (F16,)
        if self.planes:
            element, scale = (plane.dtype for plane in self.planes)
            if element == E2M1 and scale in (UE4M3, E4M3_FNUZ):
                return F16, BF16
            return (BF16,) if element.bits <= 8 and scale == E8M0 else ()
        dtype = self.value.dtype
        return (dtype,) if dtype.bits == 16 else (F16, BF16) if dtype.bits <= 8 else ()

    @cached_property
    def is_plain(self) -> bool:
        """Whether memory holds it just as the instruction takes it."""
        return bool(self.scaling) or (self.is_load and self.value.dtype == self.dtype and not self.is_turned)

    @cached_property
    def terms(self) -> int:
        """How many values of `dtype` it takes to add up to one of its own."""
        is_exact = self.scaling or self.dtype in (self.value.dtype, *self.exact_in)
        return 1 if is_exact else 2 if self.value.dtype == F16 else 3

    def is_prepared(self, prepass: tuple[str, ...] | None) -> bool:
        return self.hoistable and any(name in (prepass or ()) for name in self.names)

    def is_contiguous(self, axis: Axis) -> bool:
        """Whether it is a tile of a tensor whose elements are adjacent along `axis`."""
        data = self.loads[0] if self.is_load or self.planes else None
        return data is not None and data.contiguous_axis is axis and packed_axis(data) in (None, axis)

    def decoder(self, target: Target, dtype: DType | None = None) -> Decoder | None:
        return target.decoder(*(plane.dtype for plane in self.planes), dtype or self.dtype)


def without_factors(value: Value, k: Axis, definitions: dict[Value, Op]) -> tuple[Value, list[Value]]:
    """An operand before it was widened and given its global scales, and those, which apply after the sum over `k`."""
    factors = []
    while (op := definitions.get(value)) and (isinstance(op, GlobalScale) or _only_widens(op)):
        if any(k in factor.axes for factor in op.operands[1:]):
            break
        value, *factor = op.operands
        factors += factor
    return value, factors


def choose_kind(dot: Dot, pair: tuple[Operand, Operand], is_matrix: bool, target: Target, is_sized: bool) -> Kind:
    """That of an instruction which takes the operands as they are, if there is one. Otherwise they become 16-bit."""
    k = dot.axis
    if dot.result.dtype == I32:
        return _integer_kind(k, pair, is_matrix, target, is_sized)
    # From shared memory, narrow operands with short sums or with scales must be contiguous along K.
    is_contiguous = all(x.is_contiguous(k) for x in pair)
    own = tuple((x.planes[0] if x.planes else x.value).dtype for x in pair)
    for one in target.instructions if is_matrix else ():
        if one.dtypes != own or ((one.longest_sum or one.scaling) and one.reads_shared and not is_contiguous):
            continue
        deepest = min(dot.scale_block or _DEEP, one.longest_sum or _DEEP)
        size = k.size if is_sized or k.whole else deepest
        if size % one.k == 0 and size <= (one.longest_sum or size) and all(_fits(x, k, one) for x in pair):
            return one.kind
    common = next((dtype for dtype in pair[0].exact_in if dtype in pair[1].exact_in), BF16)
    return (common, common), None


def _integer_kind(k: Axis, pair: tuple[Operand, Operand], is_matrix: bool, target: Target, is_sized: bool) -> Kind:
    """Where K is too short for the instruction, floats are exact too. It tells the operands which are turned."""
    kind = (pair[0].value.dtype, pair[1].value.dtype), None
    one = next(one for one in target.instructions if one.kind == kind)
    if (is_sized or k.whole) and k.size % one.k and k.size <= _LONGEST_EXACT_SUM:
        return (F16, F16), None
    for operand in pair if is_matrix and not one.transposes else ():
        operand.is_turned = operand.is_load and operand.loads[-1].contiguous_axis not in (k, None)
    return kind


def _fits(operand: Operand, k: Axis, instruction: MatrixInstruction) -> bool:
    """Whether it has just the scales that the instruction takes."""
    if not (operand.planes and (scaling := instruction.scaling)):
        return not (operand.planes or instruction.scaling)
    scales = next(op for op in operand.loads if op.result is operand.planes[1])
    return operand.planes[1].dtype == scaling.dtype and scales.constancy.get(k, 1) % scaling.block == 0


def _only_widens(op: Op) -> bool:
    widened = [Value(F32, x.axes) for x in op.operands if x.dtype.is_float]
    return isinstance(op, Cast) and alike(op.results, widened)
