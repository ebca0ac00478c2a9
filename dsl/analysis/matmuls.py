"""What a `Dot` multiplies: the facts that both the choice of a schedule and `select_mma` go by."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

from tilewright.analysis.default_layouts import followers
from tilewright.analysis.operands import Operand, before_rounding, choose_kind, without_factors
from tilewright.core.errors import Location, ScheduleError
from tilewright.core.index import ZERO, known, variables
from tilewright.ir.hardware import COLUMNS, ROWS, Kind, MatrixInstruction
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Access, Bind, Cast, Dot, Grid, Index, Load, Loop, Pick, Reduce, Scalar
from tilewright.ir.tile import Axis, Op, Subscript, Value
from tilewright.ir.tiling import CHUNK_ROWS, Joint, Tiling, parts
from tilewright.targets import Target

Sizes = tuple[int, ...]  # of the parts of a matmul's rows, or of its columns


@dataclass(eq=False)
class Matmul:
    op: Dot
    left: Operand
    right: Operand
    batch: tuple[Axis, ...]  # on both operands, besides K
    swaps: tuple[bool, ...] = (False, True)  # the ways round in which a matrix instruction may take it

    @property
    def k(self) -> Axis:
        return self.op.axis

    @property
    def factors(self) -> list[Value]:
        return [*self.left.factors, *self.right.factors]

    @property
    def is_matrix(self) -> bool:
        """Whether a matrix instruction takes it."""
        return self.has_sides and not self.obstacle

    @property
    def has_sides(self) -> bool:
        """Whether it has rows and columns."""
        axes = self.left.axis, self.right.axis, self.k
        return all(axis and any(x.size > 1 or x.whole or x.parent for x in parts(axis)) for axis in axes)

    @property
    def is_plain(self) -> bool:
        """Whether it has one axis for its rows, one for its columns, and no batch."""
        return not (self.batch or any(isinstance(x.axis, Joint) for x in (self.left, self.right)))

    @property
    def obstacle(self) -> str | None:
        """What keeps one with rows and columns from the matrix unit, and the remedy."""
        axes = [*parts(self.left.axis), *parts(self.right.axis), *self.batch, self.k]
        if any(axis.parent for axis in axes) or (self.left.segments and self.right.segments):
            return "it is by segments that no instruction takes. Make them an axis of the tensor, with torch's view"
        if batch := next((x for x in self.batch if x.whole and x.extent.low > 1), None):
            return f"both operands have a whole axis of {batch.extent}. Run over it with tw.each"
        if not self.swaps and (batch := next((x for x in self.batch if x.size > 1), None)):
            return f"both operands have {batch}={batch.size}. Run over it with tw.each, or schedule {batch}=1"
        if not self.swaps:
            sizes = ", ".join(f"{axis}={axis.size}" for axis in axes)
            return f"no instruction fits {sizes}. Leave the tiles and the warps to the compiler"
        return None


def find_matmuls(launch: Launch, target: Target, *, is_sized: bool = True) -> list[Matmul]:
    """Before the axes are sized, K is taken to be as long as an instruction needs."""
    if not (dots := launch.body.find(Dot)):
        return []
    definitions, recipe_of, is_hoistable = launch.body.definitions(), recipes(launch), _hoistability(launch)
    products, joints = followers(launch.body, {op.result for op in dots}), dict[frozenset[Axis], Axis]()

    def side(axes: list[Axis], recipe: list[Op]) -> Axis | None:
        """Several axes go in the order of the first operand that has them, with a contiguous one last."""
        if len(axes) < 2:
            return next(iter(axes), None)
        inner = {op.contiguous_axis for op in recipe if isinstance(op, Load) and {*axes} <= {*op.result.axes}}
        return joints.setdefault(frozenset(axes), Joint(tuple(sorted(axes, key=inner.__contains__))))

    def operand(value: Value, k: Axis, batch: tuple[Axis, ...]) -> Operand:
        """Without a cast to 16 bits, if that is exact."""
        own = as_written(value, k, batch)
        source = before_rounding(own.value, definitions)
        narrow = source and as_written(source, k, batch)
        if not narrow or narrow.factors or own.value.dtype not in narrow.exact_in:
            return own
        return replace(narrow, factors=own.factors, is_widened=narrow.value.dtype.bits != 16)

    def as_written(value: Value, k: Axis, batch: tuple[Axis, ...]) -> Operand:
        value, factors = without_factors(value, k, definitions)
        # A segment fills the instruction's k as it is, or else can't be padded to it.
        is_deep = k.whole and k.extent.low % target.instructions[0].k == 0 and not target.tensor_columns
        segments = tuple(axis for axis in value.axes if axis.parent and is_deep and axis not in batch)
        others = [axis for axis in value.axes if axis not in (k, *segments, *batch)]
        recipe = recipe_of(value)
        # A workspace can't be empty, and an axis with no offset is as long as a tensor that isn't.
        has_k = k.extent.low > 0 or any(isinstance(op, Load) and Subscript(k) in op.index for op in recipe)
        hoistable = bool(recipe) and has_k and is_hoistable(recipe, k)
        return Operand(value, factors, side(others, recipe), segments, recipe, hoistable, is_product=value in products)

    matmuls = []
    for op in dots:
        batch = tuple(axis for axis in op.result.axes if all(axis in x.axes for x in op.operands[:2]))
        left, right = (operand(x, op.axis, batch) for x in op.operands[:2])
        matmuls.append(matmul := Matmul(op, left, right, batch))
        if launch.warps and matmul.has_sides and not matmul.is_plain:
            matmul.swaps = _fitting_swaps(matmul, target, launch.warps)
        (left.dtype, right.dtype), scaling = choose_kind(op, (left, right), matmul.is_matrix, target, is_sized)
        left.scaling = right.scaling = scaling
    return matmuls


def _fitting_swaps(matmul: Matmul, target: Target, warps: int) -> tuple[bool, ...]:
    """Whole axes count as `size_axes` pads them."""
    least = target.instructions[0]

    def padded(axis: Axis | None, size: int) -> Sizes:
        first, *rest = sizes_of(axis)
        return max(first, size // math.prod(rest)) if axis and axis.whole else first, *rest

    def fits(rows: Operand, columns: Operand) -> bool:
        sizes = padded(rows.axis, least.rows), padded(columns.axis, least.k), padded(matmul.k, least.k)[0]
        return not columns.segments and bool(fit_instruction(target, least.kind, warps, *sizes, (False, False)))

    pairs = {False: (matmul.left, matmul.right), True: (matmul.right, matmul.left)}
    return tuple(swap for swap in pairs if all(x.size == 1 for x in matmul.batch) and fits(*pairs[swap]))


def sizes_of(axis: Axis | None) -> Sizes:
    return tuple(part.size for part in parts(axis))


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


def _hoistability(launch: Launch) -> Callable[[list[Op], Axis], bool]:
    bound = {op.var for op in launch.body.find(Bind)}
    has_simple_lists = not launch.body.find(Pick) or list_axis(launch) is not None
    aligned = {op.axis for op in launch.body.find(Loop) if (op.outer[0] if op.outer else op.axis.start) == ZERO}

    def is_hoistable(recipe: list[Op], k: Axis) -> bool:
        loads, axes = [op for op in recipe if isinstance(op, Load)], axes_used(recipe)
        offsets = [entry.offset for op in loads for entry in op.index if entry.offset]
        # Under bounds, the tiles must be a workspace's own, and a load must be there to be cleared at their edges.
        is_copy = all(isinstance(op, Load | Cast) for op in recipe if op.result.axes)
        return (
            has_simple_lists
            and (not k.bounds or (k in aligned and is_copy and sum(bool(op.result.axes) for op in loads) == 1))
            and any(op.result.axes for op in loads)
            and all(op.plane.regular for op in loads)
            and not bound.intersection(variables(*(op.expr for op in recipe if isinstance(op, Scalar)), *offsets))
            and not (any(axis.bounds for axis in axes if axis is not k) and any(axis.each for axis in axes))
            and not any(axis.open for axis in axes)
            and sum(axis.each for axis in axes) + max(2, sum(not x.parent for x in recipe[-1].result.axes)) <= 5
        )

    return is_hoistable


def summed_sides(pairs: Iterable[tuple[Operand, Operand]], launch: Launch) -> tuple[bool, bool]:
    """Whether anything sums along the rows of one of these matmuls, and along the columns."""
    axes, pairs = {op.axis for op in launch.body.find(Dot, Reduce)}, list(pairs)
    rows, columns = (any(axes.intersection(parts(pair[side].axis)) for pair in pairs) for side in (0, 1))
    return rows, columns


def kind_of(rows: Operand, columns: Operand) -> Kind:
    return (rows.dtype, columns.dtype), rows.scaling


def orient(matmuls: list[Matmul], swap: bool, target: Target) -> dict[Matmul, tuple[Operand, Operand]]:
    """Each matmul's operands as (rows, columns). `swap` settles the first; the others follow its axes."""
    sides: dict[Axis | None, int] = {}
    oriented = {}
    for matmul in (matmul for matmul in matmuls if matmul.is_matrix):
        left, right = matmul.left, matmul.right
        swapped = bool(sides[left.axis]) if left.axis in sides else not sides.get(right.axis, not swap)
        if sides.get(left.axis) == sides.get(right.axis) == 1:  # neither can follow
            # Tensor memory has only tall tiles, so an axis whose tile may be short stays among the columns.
            swapped = bool(target.tensor_columns and right.axis and right.axis.whole)
        swapped = bool(right.segments) or (swapped and not left.segments)
        swapped = swapped if swapped in matmul.swaps else not swapped
        rows, columns = oriented[matmul] = (right, left) if swapped else (left, right)
        sides = {rows.axis: 0, columns.axis: 1, **sides}
    return oriented


@cache
def fit_instruction(
    target: Target, kind: Kind, warps: int, heights: Sizes, widths: Sizes, k: int, summed: tuple[bool, bool]
) -> tuple[MatrixInstruction, int, int] | None:
    """The instruction for a tile, and how many groups of warps share its rows and its columns.

    They share a side that is `summed` later only if they must, so that such a sum stays within a warp.
    """
    best, least, rows, columns = None, (0, 0, 0, 0), math.prod(heights), math.prod(widths)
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
            if spare or rows % (down * instruction.rows) or columns % (across * instruction.columns):
                continue
            if _keeps_parts(instruction, ROWS, heights, down) and _keeps_parts(instruction, COLUMNS, widths, across):
                # Elements that a group reads for each step along K. Every instruction reads a shared operand again.
                again = rows // down // instruction.rows if instruction.reads_shared else 1
                traffic = rows // down + columns // across * again
                price = (down * summed[0] + across * summed[1], traffic, -instruction.columns, -instruction.k)
                if best is None or price < least:
                    best, least = (instruction, down, across), price
    return best


def _keeps_parts(instruction: MatrixInstruction, side: str, sizes: Sizes, groups: int) -> bool:
    """Whether no lane, instruction or group of warps has a share of a side that straddles one of its parts."""
    ends = [math.prod(sizes) // groups, *(digit.weight * digit.extent for digit in instruction.acc.along(side))]
    ends += [CHUNK_ROWS] if instruction.scaling and instruction.uses_tensor_memory else []
    edges = (math.prod(sizes[i:]) for i in range(1, len(sizes)))
    return all(math.lcm(edge, end) in (edge, end) for edge in edges for end in ends)


def tile_matmul(
    matmul: Matmul,
    rows: Operand,
    columns: Operand,
    warps: int,
    summed: tuple[bool, bool],
    target: Target,
    location: Location,
) -> Tiling:
    assert rows.axis
    assert columns.axis
    axes = rows.axis, columns.axis, matmul.k
    kind = kind_of(rows, columns)
    sizes = sizes_of(rows.axis), sizes_of(columns.axis), matmul.k.size
    if found := fit_instruction(target, kind, warps, *sizes, summed):
        return Tiling(found[0], *axes, *found[1:], (*rows.segments, *matmul.batch))
    least = next(instruction for instruction in target.instructions if instruction.kind == kind)
    steps = ", ".join(f"{axis}={step}" for axis, step in zip(axes, (least.rows, least.columns, least.k)))
    raise ScheduleError(
        f"{warps} warps can't cover a matmul of {', '.join(f'{axis}={axis.size}' for axis in axes)} "
        f"({matmul.op.location}) with {target.name}'s {least.unit.name}.",
        f"Give {'8 or' if least.uses_tensor_memory else 'every'} {least.warps} warp(s) a multiple of {steps}"
        + (", or change swap." if least.rows != least.columns else "."),
        location,
    )
