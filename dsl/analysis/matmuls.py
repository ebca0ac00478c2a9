"""What a `Dot` multiplies: the facts that both the choice of a schedule and `select_mma` go by."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from tilewright.analysis.default_layouts import packed_axis
from tilewright.core.dtypes import BF16, E2M1, E4M3_FNUZ, E8M0, F16, F32, UE4M3, DType
from tilewright.core.index import known, variables
from tilewright.ir.hardware import Decoder, Kind, MatrixInstruction, Scaling
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Bind, Cast, Dot, GlobalScale, Grid, Index, Load, Pick, Reduce, Scalar
from tilewright.ir.planned_ops import Decode
from tilewright.ir.tile import Axis, Op, Subscript, Value, alike
from tilewright.targets import Target

_DEEP = 2**10  # a multiple of every instruction's k


@dataclass(eq=False)
class Operand:
    value: Value  # without its global scale
    factors: list[Value]  # scalars that apply after the sum
    axis: Axis | None  # its one axis besides the summed one and `segments`, if it has exactly one
    segments: tuple[Axis, ...]  # an axis that counts the segments of the summed one: more rows, for the same columns
    recipe: list[Op]  # the operations that compute it from loads, itself last; none if it needs more than loads
    hoistable: bool  # a launch of its own could compute all of it ahead
    dtype: DType = BF16  # in which it is multiplied
    scaling: Scaling | None = None  # where the instruction takes its codes and scales as they are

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
        """Its codes and scales, if it is a scaled tensor's tile."""
        return self.recipe[-1].operands if self.recipe and isinstance(self.recipe[-1], Decode) else []

    @cached_property
    def exact_in(self) -> tuple[DType, ...]:
        """The 16-bit types that hold every value that it can have."""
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
        return bool(self.scaling) or (self.is_load and self.value.dtype == self.dtype)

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
        wanted = (*(plane.dtype for plane in self.planes), dtype or self.dtype)
        return next((d for d in target.decoders if (d.element, d.scale, d.dtype) == wanted), None)


@dataclass(eq=False)
class Matmul:
    op: Dot
    left: Operand
    right: Operand

    @property
    def k(self) -> Axis:
        return self.op.axis

    @property
    def factors(self) -> list[Value]:
        return [*self.left.factors, *self.right.factors]

    @property
    def is_matrix(self) -> bool:
        """Whether it has rows and columns, and so suits a matrix instruction."""
        axes = [self.left.axis, self.right.axis, self.k]
        is_tiled = all(axis and not axis.parent and (axis.size > 1 or axis.whole) for axis in axes)
        return len(set(axes)) == 3 and is_tiled and not (self.left.segments and self.right.segments)


def find_matmuls(launch: Launch, target: Target, *, is_sized: bool = True) -> list[Matmul]:
    """Before the axes are sized, K is taken to be as long as an instruction needs."""
    if not (dots := launch.body.find(Dot)):
        return []
    definitions, recipe_of, is_hoistable = launch.body.definitions(), recipes(launch), _hoistability(launch)

    def operand(value: Value, k: Axis) -> Operand:
        factors = []
        while (op := definitions.get(value)) and (isinstance(op, GlobalScale) or _only_widens(op)):
            value, *factor = op.operands
            factors += factor
        # A segment fills the instruction's k as it is, or else can't be padded to it.
        is_deep = k.whole and k.extent.low % target.instructions[0].k == 0 and not target.tensor_columns
        segments = tuple(axis for axis in value.axes if axis.parent and is_deep)
        others = [axis for axis in value.axes if axis is not k and axis not in segments]
        recipe = recipe_of(value)
        # A workspace can't be empty, and an axis with no offset is as long as a tensor that isn't.
        has_k = k.extent.low > 0 or any(isinstance(op, Load) and Subscript(k) in op.index for op in recipe)
        hoistable = bool(recipe) and has_k and not k.bounds and is_hoistable(recipe)
        return Operand(value, factors, others[0] if len(others) == 1 else None, segments, recipe, hoistable)

    matmuls = [Matmul(op, *(operand(x, op.axis) for x in op.operands)) for op in dots]
    for matmul in matmuls:
        (matmul.left.dtype, matmul.right.dtype), scaling = _kind(matmul, target, is_sized)
        matmul.left.scaling = matmul.right.scaling = scaling
    return matmuls


def _kind(matmul: Matmul, target: Target, is_sized: bool) -> Kind:
    """That of an instruction which takes the operands as they are, if there is one. Otherwise they become 16-bit."""
    pair, k = (matmul.left, matmul.right), matmul.k
    # From shared memory, narrow operands with short sums or with scales must be contiguous along K.
    is_contiguous = all(x.is_contiguous(k) for x in pair)
    own = tuple((x.planes[0] if x.planes else x.value).dtype for x in pair)
    for one in target.instructions if matmul.is_matrix else ():
        if one.dtypes != own or ((one.longest_sum or one.scaling) and one.reads_shared and not is_contiguous):
            continue
        deepest = min(matmul.op.scale_block or _DEEP, one.longest_sum or _DEEP)
        size = k.size if is_sized or k.whole else deepest
        if size % one.k == 0 and size <= (one.longest_sum or size) and all(_fits(x, k, one) for x in pair):
            return one.kind
    common = next((dtype for dtype in pair[0].exact_in if dtype in pair[1].exact_in), BF16)
    return (common, common), None


def _fits(operand: Operand, k: Axis, instruction: MatrixInstruction) -> bool:
    """Whether it has just the scales that the instruction takes."""
    if not (operand.planes and (scaling := instruction.scaling)):
        return not (operand.planes or instruction.scaling)
    scales = next(op for op in operand.loads if op.result is operand.planes[1])
    return operand.planes[1].dtype == scaling.dtype and scales.constancy.get(k, 1) % scaling.block == 0


def _only_widens(op: Op) -> bool:
    widened = [Value(F32, x.axes) for x in op.operands if x.dtype.is_float]
    return isinstance(op, Cast) and alike(op.results, widened)


def recipes(launch: Launch) -> Callable[[Value], list[Op]]:
    """For a value, the operations, in order, that compute it elementwise from loads; none if it needs more."""
    definitions, stored = launch.body.definitions(), launch.stored()
    places = {op: i for i, op in enumerate(launch.body.walk())}

    def recipe(value: Value) -> list[Op]:
        found, pending = set[Op](), [value]
        while pending:
            op = definitions.get(pending.pop())
            if op is None or not op.is_repeatable(stored):
                return []
            if op not in found:
                found.add(op)
                pending += op.operands
        return sorted(found, key=places.__getitem__)

    return recipe


def axes_used(recipe: list[Op]) -> list[Axis]:
    accesses_first = sorted(recipe, key=lambda op: not isinstance(op, Access))
    return list(dict.fromkeys(axis for op in accesses_first for axis in op.named_axes))


def list_axis(launch: Launch) -> Axis | None:
    """The outer grid's axis, if it runs over whole lists and nothing else picks an item or sets a range."""
    outer, *inner = launch.body.find(Grid)
    (axis, *others), definitions = outer.axes, launch.body.definitions()
    picks = launch.body.find(Pick)

    def follows_axis(pick: Pick) -> bool:
        position = definitions.get(pick.operands[0])
        is_index = isinstance(position, Index) and position.axis is axis
        return is_index and pick in outer.blocks[0].ops and known(axis.extent) == len(pick.tensor.items)

    is_simple = picks and len(inner) == 1 and not others and not launch.body.find(Bind)
    return axis if is_simple and all(map(follows_axis, picks)) else None


def _hoistability(launch: Launch) -> Callable[[list[Op]], bool]:
    bound = {op.var for op in launch.body.find(Bind)}
    has_simple_lists = not launch.body.find(Pick) or list_axis(launch) is not None

    def is_hoistable(recipe: list[Op]) -> bool:
        loads, axes = [op for op in recipe if isinstance(op, Load)], axes_used(recipe)
        offsets = [entry.offset for op in loads for entry in op.index if entry.offset]
        return (
            has_simple_lists
            and any(op.result.axes for op in loads)
            and all(op.plane.regular for op in loads)
            and not bound.intersection(variables(*(op.expr for op in recipe if isinstance(op, Scalar)), *offsets))
            and not (any(axis.bounds for axis in axes) and any(axis.each for axis in axes))
            and not any(axis.open for axis in axes)
            and sum(axis.each for axis in axes) <= 3
        )

    return is_hoistable


def summed_sides(pairs: Iterable[tuple[Operand, Operand]], launch: Launch) -> tuple[bool, bool]:
    """Whether anything sums along the rows of one of these matmuls, and along the columns."""
    axes, pairs = {op.axis for op in launch.body.find(Dot, Reduce)}, list(pairs)
    return any(rows.axis in axes for rows, _ in pairs), any(columns.axis in axes for _, columns in pairs)


def kind_of(rows: Operand, columns: Operand) -> Kind:
    return (rows.dtype, columns.dtype), rows.scaling


def orient(matmuls: list[Matmul], swap: bool) -> dict[Matmul, tuple[Operand, Operand]]:
    """Each matmul's operands as (rows, columns). `swap` settles the first; the others follow its axes."""
    sides: dict[Axis | None, int] = {}
    oriented = {}
    for matmul in (matmul for matmul in matmuls if matmul.is_matrix):
        left, right = matmul.left, matmul.right
        swapped = bool(sides[left.axis]) if left.axis in sides else not sides.get(right.axis, not swap)
        swapped = bool(right.segments) or (swapped and not left.segments)
        rows, columns = oriented[matmul] = (right, left) if swapped else (left, right)
        sides = {rows.axis: 0, columns.axis: 1, **sides}
    return oriented


@cache
def fit_instruction(
    target: Target, kind: Kind, warps: int, rows: int, columns: int, k: int, summed: tuple[bool, bool]
) -> tuple[MatrixInstruction, int, int] | None:
    """The instruction for a tile, and how many groups of warps share its rows and its columns.

    They share a side that is `summed` later only if they must, so that such a sum stays within a warp.
    """
    best, least = None, (0, 0, 0, 0)
    for instruction in target.instructions:
        groups, spare = divmod(warps, instruction.warps)
        if instruction.kind != kind or spare or k % instruction.k or columns % instruction.columns:
            continue
        # Tensor memory has its own rules for who holds what, and for where in a chunk of scales an instruction starts.
        is_astray = instruction.scaling and instruction.columns < columns and instruction.columns % 64
        if instruction.uses_tensor_memory and (groups > 1 or is_astray):
            continue
        for down in range(1, groups + 1):
            across, spare = divmod(groups, down)
            if not (spare or rows % (down * instruction.rows) or columns % (across * instruction.columns)):
                # Elements that a group reads for each step along K. A shared operand is read again
                # by every instruction.
                again = rows // down // instruction.rows if instruction.reads_shared else 1
                traffic = rows // down + columns // across * again
                price = (down * summed[0] + across * summed[1], traffic, -instruction.columns, -instruction.k)
                if best is None or price < least:
                    best, least = (instruction, down, across), price
    return best
