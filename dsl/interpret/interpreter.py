"""The interpreter, which defines the language: runs a traced program on CPU tensors, one tile at a time, in NumPy.

A value is an array with a dimension for each of its axes, in their order; a float of any width is held as fp32. Tiles
are clipped to their extents, so what lies past an edge doesn't exist here. Their sizes are the interpreter's own:
large for speed, but small along an axis on whose tiles the results might depend, so that a mistake there shows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.analysis.axes import iterated_axes, segments_along
from tilewright.core.dtypes import F32, DType
from tilewright.core.formats import RANGES
from tilewright.core.index import Expr, Var, evaluate
from tilewright.core.integers import cdiv, round_up
from tilewright.interpret.memory import NUMPY_TYPES, Array, Memory, rounded
from tilewright.ir import ops
from tilewright.ir.program import Program
from tilewright.ir.tensors import Plane, Tensor
from tilewright.ir.tile import Axis, Block, Op, Value, tile_axes
from tilewright.language import check
from tilewright.language.printing import PrintingProgram

_TILE_ELEMENTS = 2**20
_SMALL_TILE, _FEWEST_TILES = 64, 3


def _rounded(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


_FUNCTIONS: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs}
_FUNCTIONS |= {"div": np.divide, "floordiv": np.floor_divide, "mod": np.mod}
_FUNCTIONS |= {"min": np.fmin, "max": np.fmax, "max_nan": np.maximum, "select": np.where}
_FUNCTIONS |= {"exp": _rounded(np.exp), "log": _rounded(np.log), "tanh": _rounded(np.tanh), "sqrt": np.sqrt}
_FUNCTIONS |= {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}
_FUNCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_FUNCTIONS |= {"shl": np.left_shift, "shr": np.right_shift}
_FUNCTIONS |= {
    "sigmoid": _rounded(lambda x: 1 / (1 + np.exp(-x))),
    "rsqrt": _rounded(lambda x: 1 / np.sqrt(x)),
    "if_finite": lambda x, y: x + y * np.float32(-0.0),
    "mulhi": lambda x, y: (x.view(np.uint32).astype(np.uint64) * y.view(np.uint32) >> np.uint64(32)).astype(np.int32),
    "bits": lambda x: x.view(np.int32),
    "from_bits": lambda x: x.view(np.float32),
}


def interpret(program: Program, values: Mapping[Var, Any], tile_size: int | None = None) -> None:
    """Checks the program's requirements, then runs it. Tests pass a small `tile_size`, for many iterations."""
    check(program, values)
    with np.errstate(all="ignore"):
        body = program.with_prints if isinstance(program, PrintingProgram) else program.body
        size, units = tile_size or _large_tile(body), segments_along(body.walk())
        cuts = {x: (size, units.get(x, 1), x.name in program.doubtful_axes) for x in iterated_axes(body)}
        Interpreter(values, cuts).run(body)


def _large_tile(body: Block) -> int:
    """A size that keeps every tile near `_TILE_ELEMENTS`."""
    shapes = [result.axes for op in body.walk() for result in op.results]
    shapes += [tile_axes(op.index, op.operands) for op in body.find(ops.Store)]
    bits = 16
    for axes in shapes:
        if rank := sum(not axis.whole for axis in axes):
            room = _TILE_ELEMENTS // max(1, math.prod(axis.size for axis in axes if axis.whole))
            bits = min(bits, max(4, (room.bit_length() - 1) // rank))
    return 1 << bits


def convert(x: Array, dtype: DType) -> Array:
    target = NUMPY_TYPES[dtype]
    if dtype.is_float:
        return rounded(x, dtype).astype(np.float32, copy=False)
    if x.dtype.kind != "f" or target is np.bool_:
        return x.astype(target)
    limits = np.iinfo(target)
    inside = np.where(np.abs(x) < -float(limits.min), x, 0).astype(target)
    return np.where(x >= -float(limits.min), limits.max, np.where(x <= limits.min, limits.min, inside))


def _arrange(x: Array, own: Sequence[Axis], axes: Sequence[Axis]) -> Array:
    """`x`, whose dimensions are `own`, with a dimension for each of `axes`: of size 1 where it has none."""
    if own == axes:
        return x
    x = x.transpose([own.index(axis) for axis in axes if axis in own])
    return x[(*(slice(None) if axis in own else None for axis in axes), ...)]


class Interpreter:
    """Has a method for each kind of operation, which returns its result if it has exactly one and no blocks."""

    def __init__(self, values: Mapping[Var, Any], cuts: Mapping[Axis, tuple[int, int, bool]]) -> None:
        self.variables: dict[Any, Any] = dict(values)
        self.cuts = cuts  # each axis's size of tile, what that is a multiple of, and whether to keep it small
        self.arrays: dict[Value, Array] = {}
        self.unscaled: dict[Value, tuple[Array, Array]] = {}  # a load before its global scale, and that scale
        self.tiles: dict[Axis, range] = {}
        self.picked: dict[Plane, Plane] = {}
        self.memories: dict[Plane, Any] = {}

    def open(self, plane: Plane) -> Memory:
        if plane not in self.memories:
            self.memories[plane] = Memory(plane, self.variables)
        memory: Memory = self.memories[plane]
        return memory

    def convert(self, x: Array, dtype: DType) -> Array:
        return convert(x, dtype)

    def limit(self, extent: Expr) -> int:
        """Where a dimension ends, for the positions that are computed."""
        return int(self.variables[extent])

    def memory(self, plane: Plane) -> Memory:
        return self.open(self.picked.get(plane, plane))

    def run(self, block: Block) -> None:
        for op in block.ops:
            if (result := getattr(self, f"run_{op.name}")(op)) is not None:
                self.arrays[op.result] = np.asarray(result)

    def get(self, value: Value, axes: Sequence[Axis]) -> Array:
        return _arrange(self.arrays[value], value.axes, axes)

    def positions(self, axis: Axis) -> range:
        if axis.parent:
            return range(cdiv(len(self.positions(axis.parent)), axis.segment))
        return range(evaluate(axis.extent, {})) if axis.whole else self.tiles[axis]

    def shape(self, axes: Sequence[Axis]) -> list[int]:
        return [len(self.positions(axis)) for axis in axes]

    def span(self, axis: Axis) -> range:
        return range(evaluate(axis.start, self.variables), evaluate(axis.stop, self.variables))

    def cut(self, axis: Axis) -> Iterator[range]:
        whole, (size, unit, is_small) = self.span(axis), self.cuts[axis]
        size = min(size, _SMALL_TILE, len(whole) // _FEWEST_TILES + 1) if is_small else size
        size = 1 if axis.each else round_up(size, unit)
        return (whole[first : first + size] for first in range(0, len(whole), size))

    def run_grid(self, op: ops.Grid) -> None:
        for tiles in itertools.product(*map(self.cut, op.axes)):
            self.tiles.update(zip(op.axes, tiles, strict=True))
            self.run(op.blocks[0])

    def run_loop(self, op: ops.Loop) -> None:
        body, carried = op.blocks[0], op.operands
        for tile in self.cut(op.axis):
            self.tiles[op.axis] = tile
            self.assign(body.parameters, carried)
            self.run(body)
            carried = body.yields
        self.assign(op.results, carried)

    def run_branch(self, op: Op) -> None:
        self.run(block := op.blocks[0 if self.arrays[op.operands[0]] else 1])
        self.assign(op.results, block.yields)

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        self.arrays |= {target: self.get(source, target.axes) for target, source in zip(targets, sources, strict=True)}

    def run_print(self, op: ops.Print) -> None:
        op.show(self.get, self.positions)

    def run_constant(self, op: ops.Constant) -> Array:
        return np.broadcast_to(self.convert(np.array(op.value), op.result.dtype), self.shape(op.result.axes))

    def run_scalar(self, op: ops.Scalar) -> Array:
        return self.convert(np.array(evaluate(op.expr, self.variables)), op.result.dtype)

    def run_bind(self, op: ops.Bind) -> None:
        self.variables[op.var] = int(self.arrays[op.operands[0]])

    def run_pick(self, op: ops.Pick) -> None:
        tensor, position = op.tensor, int(self.arrays[op.operands[0]])
        item = tensor.items[position]
        for part in tensor.data, tensor.scales, tensor.global_scale:
            if isinstance(part, Plane):
                self.picked[part] = part.items[position]
            elif part:
                self.variables[part] = self.variables[item.global_scale]
        self.variables.update(zip(tensor.shape, [self.variables[extent] for extent in item.shape], strict=True))

    def run_index(self, op: ops.Index) -> Array:
        positions = self.positions(op.axis)
        coordinates = np.arange(positions.start, positions.stop, dtype=np.int32) // op.segment
        return np.reshape(coordinates, self.shape(op.result.axes))

    def locate(
        self, op: ops.Access, positions: Sequence[Value], axes: Sequence[Axis]
    ) -> tuple[Tensor, list[Array], Array]:
        """The tensor, coordinates that are safe to read unless it is empty, and which of them were in range."""
        tensor, remaining = op.tensor, iter(positions)
        coordinates, valid = [], np.array(True)
        for entry, extent in zip(op.index, tensor.shape, strict=True):
            if entry.axis is None:
                coordinate = self.get(next(remaining), axes).astype(np.int64)
            else:
                span, own = self.positions(entry.axis), [] if entry.axis.each else [entry.axis]
                coordinate = _arrange(np.arange(span.start, span.stop).reshape(self.shape(own)), own, axes)
            if entry.axis is None or entry.offset is not None:
                coordinate = coordinate + (evaluate(entry.offset, self.variables) if entry.offset else 0)
                inside = (coordinate >= 0) & (coordinate < self.limit(extent))
                coordinate, valid = np.where(inside, coordinate, 0), valid & inside
            coordinates.append(coordinate)
        return tensor, coordinates, valid

    def run_load(self, op: ops.Load) -> Array:
        tensor, coordinates, valid = self.locate(op, op.operands, op.result.axes)
        self.unscaled.pop(op.result, None)
        if not valid.any():
            return np.broadcast_to(self.convert(np.array(0), op.result.dtype), self.shape(op.result.axes))
        tile, is_scaled = self.memory(op.plane).read(coordinates), isinstance(op, ops.ScaledLoad)
        if is_scaled and tensor.scales:
            tile = tile * self.memory(tensor.scales).read(coordinates)
        tile = tile if valid.all() else np.where(valid, tile, 0)
        if not is_scaled or (source := tensor.global_scale) is None:
            return tile
        factor = self.memory(source).read([]) if isinstance(source, Plane) else np.array(self.variables[source])
        self.unscaled[op.result] = tile, (factor := self.convert(factor, F32))
        return np.where(valid, tile * factor, 0)

    run_scaled_load = run_load

    def run_store(self, op: ops.Store) -> None:
        tile, *positions = op.operands
        axes = tile_axes(op.index, positions)
        _, coordinates, valid = self.locate(op, positions, axes)
        self.memory(op.plane).write(coordinates, self.get(tile, axes), valid, op.merge)

    def run_map(self, op: ops.Map) -> Any:
        return self.apply(op, [self.get(operand, op.result.axes) for operand in op.operands])

    def run_global_scale(self, op: ops.GlobalScale) -> Any:
        self.unscaled[op.result] = self.get(op.operands[0], op.result.axes), self.arrays[op.operands[1]]
        return self.run_map(op)

    def run_stochastic_round(self, op: ops.StochasticRound) -> Array:
        (x, noise), limits = (self.get(operand, op.result.axes) for operand in op.operands), RANGES[op.element]
        size, dropped = np.abs(x).astype(np.float32), 23 - limits.mantissa_bits
        lift = np.float32(limits.least_normal) * (size < limits.least_normal)  # to a binade with the subnormals' step
        bits = np.asarray(size + lift).view(np.int32) + (noise << dropped - 8)
        return np.where(x == x, np.copysign(np.asarray(bits >> dropped << dropped).view(np.float32) - lift, x), x)

    def apply(self, op: ops.Map, operands: list[Array]) -> Any:
        return _FUNCTIONS[op.function](*operands)

    def run_cast(self, op: Op) -> Array:
        converted = self.convert(self.get(op.operands[0], op.result.axes), op.result.dtype)
        return np.broadcast_to(converted, self.shape(op.result.axes))

    def run_reduce(self, op: ops.Reduce) -> Any:
        x, function = self.get(op.operands[0], (*op.result.axes, op.axis)), op.function
        if x.shape[-1] == 0:
            identity = {"add": 0.0, "min": math.inf}.get(function, -math.inf)
            return self.convert(np.full(x.shape[:-1], identity), op.result.dtype)
        return _FUNCTIONS[function].reduce(x, axis=-1, dtype=x.dtype)

    def run_block_max(self, op: ops.BlockMax) -> Any:
        x, d = self.get(op.operands[0], op.result.axes), op.result.axes.index(op.axis)
        x = np.broadcast_to(x, self.shape(op.result.axes))
        positions = np.arange(x.shape[d])
        largest = _FUNCTIONS[op.function].reduceat
        return largest(x, positions[:: op.block], d).take(positions // op.block, d) if x.size else x

    def run_dot(self, op: ops.Dot) -> Array:
        a, b = op.operands
        batch = [axis for axis in op.result.axes if axis in a.axes and axis in b.axes]
        rows, columns = ([axis for axis in op.result.axes if axis not in other.axes] for other in (b, a))
        matrices, factors = [], []
        for operand, groups in (a, (batch, rows, [op.axis])), (b, (batch, [op.axis], columns)):
            x, *factor = self.unscaled.get(operand, [self.arrays[operand]])
            x = _arrange(np.asarray(x), operand.axes, [axis for group in groups for axis in group])
            matrices.append(x.reshape([math.prod(self.shape(group)) for group in groups]))
            factors += factor
        product = functools.reduce(np.multiply, factors, np.matmul(*matrices))
        return _arrange(product.reshape(self.shape(own := batch + rows + columns)), own, op.result.axes)

    def run_relabel(self, op: ops.Relabel) -> Array:
        kept = [axis for axis in op.result.axes if axis not in op.new]
        x = self.get(op.operands[0], (*kept, *op.old))
        x = x.reshape(*self.shape(kept), math.prod(self.shape(op.old)))
        # A last segment that is cut short is filled with zeros, which joining removes.
        length = math.prod(self.shape(op.new))
        x = np.pad(x, [(0, 0)] * len(kept) + [(0, max(0, length - x.shape[-1]))])[..., :length]
        return _arrange(x.reshape(self.shape(own := [*kept, *op.new])), own, op.result.axes)
