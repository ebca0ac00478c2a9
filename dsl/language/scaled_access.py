"""Loads from and stores to a `tw.Scaled`, and `.to(format)`: finds each block's axes, and refuses what cuts a block."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core import index
from tilewright.core.dtypes import BF16, E8M0, F32, I8, I32, U8, integer_range, is_signed
from tilewright.core.errors import ArgumentError
from tilewright.core.formats import UNSIGNED, Format, amax_range
from tilewright.ir import tensors as ir
from tilewright.ir.ops import Cast, GlobalScale, Load, ScaledLoad, Store
from tilewright.ir.tile import Axis, Subscript, Value, joined_axes, tile_axes
from tilewright.language.dims import Dims, spell
from tilewright.language.quantize import NOISE_BYTES, compute, quantize, random_bytes, reach, reciprocal
from tilewright.language.recorder import build, current, refuse


@dataclass(frozen=True)
class ScaledAccess:
    """One index into a scaled tensor whose blocks run along dimension `axis`."""

    tensor: ir.Tensor
    label: str
    form: Format
    axis: int
    subscripts: tuple[Subscript, ...]
    positions: Sequence[Value]

    def load(self, axes: tuple[Axis, ...]) -> tuple[Value, Value | None]:
        """Its values in f32, and as `@` takes them if that differs."""
        load = ScaledLoad(self.tensor, self.subscripts, self.tensor.data)
        loaded = build().add(load, self.positions, Value(F32, axes))
        if factors := self._global_scales():
            return build().map(GlobalScale(), loaded, factors), None
        return self._with_amax(loaded) if self.tensor.amax else (loaded, None)

    def _global_scales(self) -> Value | None:
        """Those of the tile's elements, if the tensor has several."""
        if not isinstance(plane := self.tensor.global_scale, ir.Plane) or not plane.shape:
            return None
        remaining, subscripts, positions = iter(self.positions), [], []
        for entry, granule in zip(self.subscripts, plane.granules, strict=True):
            position = None if entry.axis else next(remaining)
            subscripts.append(entry if granule == 1 else Subscript(None))
            positions += [build().constant(0, I32)] if granule > 1 else [position] if position else []
        tensor = ir.Tensor(plane.name, plane.shape, plane, storage=current().number_storage)
        return build().add(Load(tensor, (*subscripts,), plane), positions, Value(F32, tile_axes(subscripts, positions)))

    def _with_amax(self, loaded: Value) -> tuple[Value, Value | None]:
        """The values of a tensor with an `amax`, in Transformer Engine's order of operations, and as `@` takes them.

        `loaded` is its codes times its block scales.
        """
        assert self.tensor.amax and self.tensor.scales
        amax, share = _number(self.tensor.amax), reciprocal(amax_range(self.form))
        if not self.tensor.data.dtype.is_float:
            return build().map(GlobalScale(), loaded, compute("mul", amax, share)), None
        codes, scales = (self._load(plane, loaded.axes) for plane in (self.tensor.data, self.tensor.scales))
        values = compute("mul", codes, compute("mul", compute("mul", scales, amax), share))
        return values, build().map(GlobalScale(), loaded, compute("mul", amax, share))

    def _load(self, plane: ir.Plane, axes: tuple[Axis, ...]) -> Value:
        load = Load(replace(self.tensor, scales=None), self.subscripts, plane)
        return build().cast(build().add(load, self.positions, Value(plane.dtype, axes)), F32)

    def store(self, x: Value) -> None:
        tensor, (rows, size) = self.tensor, _block(self.form)
        if tensor.data.dtype.bits == 4 and size % 2:
            kind = "FP4" if tensor.data.dtype.is_float else "4-bit"
            fact = f"Argument {self.label} has blocks of {size} {kind} codes, so two blocks share a byte."
            refuse(fact, "Store to a format with an even block.", ArgumentError)
        along = self._block_axis(self.axis, size)
        block = [(along, size)]
        if rows > 1:
            block.append((self._block_axis(2 * len(tensor.shape) - 3 - self.axis, rows), rows))
        global_scale = self._global_scales()
        if isinstance(plane := tensor.sole_scale, ir.Plane):
            global_scale = _number(ir.Tensor(plane.name, (), plane, storage=current().number_storage))
        elif plane:
            global_scale = build().scalar(plane)
        amax = _number(tensor.amax) if tensor.amax else None
        noise = random_bytes(_number(tensor.seed), along, self._counter) if tensor.seed else None
        codes, scales, _, zeros = quantize(x, self.form, block, global_scale, amax, noise, self._zero())
        self._store(codes, tensor.data)
        assert tensor.scales
        self._store(scales, tensor.scales)
        if zeros and isinstance(tensor.zeros, ir.Plane):
            spread = build().add(Cast(), [zeros], Value(F32, scales.axes))
            self._store(build().cast(spread, U8), tensor.zeros)

    def _zero(self) -> int | None:
        """The zero point that a store uses, or None if each block gets its own. No uint8 could centre signed codes."""
        element, zeros = self.tensor.data.dtype, self.tensor.zeros
        if isinstance(zeros, ir.Plane):
            if zeros.regular and any(stride.high == 0 for stride in zeros.strides):
                fact = f"The zeros of argument {self.label} have a stride of zero, so several of them are one."
                refuse(fact, "Store to zeros that aren't expanded, or make them one number.", ArgumentError)
            return 0 if is_signed(element) else None
        if zeros:
            least, largest = integer_range(element)
            fact = f"Argument {self.label} has a zero point of {zeros}, and codes from {least} to {largest}."
            if zeros > largest:
                refuse(fact, "Store to a tensor whose zero point is one of its codes.", ArgumentError)
            if self.tensor.amax and reach(element, zeros) < (largest - least) // 2:
                refuse(fact, "With an amax, put the zero point in the middle of the codes.", ArgumentError)
        return zeros

    def _store(self, value: Value, plane: ir.Plane) -> None:
        """A whole axis that is one block has one scale, at its first position. Under `amax_rows`, each row has it."""
        remaining, subscripts, operands = iter(self.positions), [], [value]
        for d, entry in enumerate(self.subscripts):
            is_one_block = entry.axis and entry.axis.whole and entry.axis not in value.axes and plane.constancy(d) > 1
            subscripts.append(Subscript(None) if is_one_block else entry)
            if subscripts[-1].axis is None:
                first = build().scalar(entry.offset) if entry.offset else None
                operands.append(first or build().constant(0, I32) if is_one_block else next(remaining))
        build().effect(Store(self.tensor, tuple(subscripts), plane), operands)

    def _block_axis(self, d: int, size: int) -> Axis:
        axis, offset, extent = self.subscripts[d].axis, self.subscripts[d].offset, self.tensor.shape[d]
        blocks = f"Argument {self.label} has blocks of {size} along dimension {d}"
        if axis is None or axis.each or axis in joined_axes(self.positions):
            fact = f"{blocks}, but this stores to single positions there."
            refuse(fact, "Index that dimension with a tile variable or a bare :, and gather along no other with it.")
        if axis.bounds:
            refuse(f"{blocks}, but {axis} is ragged, so a group may end within one.", "Run blocks along another axis.")
        if offset is not None:
            length = axis.extent
            step = math.lcm(size, NOISE_BYTES) if self.tensor.seed and d == self.axis else size
            for start in (var for var in index.variables(offset) if var in current().chunk_extents):
                if not index.divides(step, start):
                    fact = f"{blocks}, but a chunk may start or end within one."
                    refuse(fact, f"Use chunks of a multiple of {step}.")
                offset, length = offset - start, current().chunk_extents[start]
            fact = f"{blocks}, but {axis} is offset by {{}}."
            current().require(index.equal(offset % step, 0), fact, f"Move by a multiple of {step}.", offset)
            stop = offset + length
            cut = index.select(index.equal(stop, extent), 0, index.minimum(stop, extent) % size)
            fact = f"{blocks}, which has {{}} elements, but this store ends at {{}}."
            current().require(index.equal(cut, 0), fact, "End it with a block, or with the tensor.", extent, stop)
        return axis

    def _counter(self, groups: Value) -> list[Value | int]:
        """The group's number, then the other coordinates from the last, with any beyond the third folded into one."""
        remaining, words, weight = iter(self.positions), [], None
        for d, entry in enumerate(self.subscripts):
            if entry.axis is None:
                word = build().cast(next(remaining), I32)
            else:
                word = groups if d == self.axis else build().index(entry.axis)
            if entry.offset is not None:
                word = compute("add", word, build().scalar(entry.offset // (NOISE_BYTES if d == self.axis else 1)))
            words.append(word)
        others = [d for d in reversed(range(len(words))) if d != self.axis]
        counter: list[Value | int] = [words[d] for d in (self.axis, *others[:3])]
        for inner, d in itertools.pairwise(others[2:]):
            extent = build().scalar(self.tensor.shape[inner])
            weight = compute("mul", weight, extent) if weight else extent
            counter[3] = compute("add", counter[3], compute("mul", words[d], weight))
        return counter + [0] * (4 - len(counter))


def _number(tensor: ir.Tensor) -> Value:
    return build().add(Load(tensor, (), tensor.data), [], Value(tensor.data.dtype))


def _block(form: Format) -> tuple[int, int]:
    """The rows and columns that share an amax."""
    return form.block[0] * form.amax_rows, form.block[1]


def round_to(x: Value, dims: Dims, form: Format) -> tuple[Value, Value | None]:
    """`x` quantized along its last dimension and multiplied out: in f32, and in bf16 if that holds it."""
    rows, size = _block(form)
    lengths, block = [size, rows][: 1 + (rows > 1)], []
    for position, length in enumerate(lengths, 1):
        axis = dims[-position].axis if position <= len(dims) else None
        if axis is None or axis.parent:
            fact = f"A tile of {spell(dims)} can't hold blocks of {rows} x {size}."
            refuse(fact, "Blocks run along its last dimensions, which must be tile variables or whole axes.")
        if axis.bounds:
            refuse(f"{axis} is ragged, so a group may end within a block.", "Run blocks along another axis.")
        block.append((axis, length))
    codes, scales, factors, zeros = quantize(x, form, block, zero=None if form.element in UNSIGNED else 0)
    steps = build().cast(codes, F32)
    values = compute("mul", compute("sub", steps, zeros) if zeros else steps, factors)
    is_short = scales.dtype == E8M0 or (scales.dtype.bits == 8 and codes.dtype not in (I8, U8))
    return values, build().cast(values, BF16) if is_short else None
