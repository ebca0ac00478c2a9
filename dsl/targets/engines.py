"""The copy engines: those that are handed a whole box, and those that every lane drives, a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from tilewright.core.index import ZERO, divides, minimum
from tilewright.core.layouts import BIT, LANE, MAX_SWIZZLE, REG, WARP, Digit, Layout, SharedLayout, packed, take, volume
from tilewright.ir.hardware import MOST_DIMENSIONS, Box, CopyEngine, Limit
from tilewright.ir.ops import Access, Load
from tilewright.ir.tensors import MAX_EXTENT

MISALIGNED = "the tile's rows don't start and end on the copy engine's boundaries"
NO_PREPASS = "Give the kernel a schedule with prepass=()."
OUT_OF_RANGE = 2**31 - 16  # the offset that stands for a chunk of zeros
LARGEST_BOX = 256  # of TMA, along each dimension
_LEAST_RUN_BYTES = 512  # of gathered rows, that are worth a copy of TMA's
_LANES = 32
_MOST_MATRICES = 32  # in a tile of TDM's
_LONGEST_OFFSET, _SCALE_BYTES = 3 * 2**29, 8


def _rows(access: Access, box: Box) -> list[Digit]:
    """The digits that count a panel's rows."""
    digits = box.layout.bits.of(BIT)
    return [x for x in digits if x.axis is not access.contiguous_axis and x.stride >= 8 * box.panel_bytes]


def _by_lanes(rows: Digit, warps: int = 1) -> Layout:
    """Each warp has a share of the rows, which its lanes take turns at."""
    own, shares = rows.cut(rows.extent // warps)
    lanes, rest = own.cut(math.gcd(own.extent, _LANES))
    return Layout([*packed([lanes], LANE), *packed([rest]), *packed([shares], WARP)])


def _can_fold(access: Access, box: Box) -> bool:
    """Atoms of shuffled codes all start in one bank. A swizzle sets them apart, if TMA has a dimension to spare."""
    plane = access.plane
    is_whole = plane.atom_bytes % MAX_SWIZZLE == box.panel_bytes % (8 * MAX_SWIZZLE) == 0
    return is_whole and plane is access.tensor.data and isinstance(access, Load) and len(access.index) < MOST_DIMENSIONS


class _BoxEngine(CopyEngine):
    longest_stride: ClassVar[int]  # in bytes

    def chunk_sizes(self, access: Access) -> list[int]:
        return [nbytes for nbytes in self.chunks if nbytes <= access.plane.alignment]

    def fit(self, access: Access, box: Box) -> Box | str:
        """Each panel is a copy of its own, which starts where the swizzle does."""
        is_even = box.panels == 1 or box.layout.dense_bytes // box.panels % (8 * box.layout.swizzle) == 0
        return box if is_even else MISALIGNED

    def cost(self, box: Box, threads: int) -> tuple[int, int]:
        return box.layout.nbytes, 0

    def limits(self, access: Access, box: Box, name: str) -> Iterator[Limit]:
        own, engine = access.plane, self.name.upper()
        planes, unit = own.items or [own], min(4, own.atom_bytes, own.alignment)  # of its coordinates, which are i32
        rows = tuple(plane.atoms[own.inner] * own.atom_bytes for plane in planes)
        fact = f"{name} has rows of {{}} bytes for {engine} to copy"
        yield Limit(rows, MAX_EXTENT * unit, fact, "Split the call along its contiguous dimension.")
        strides = tuple(stride for plane in planes for stride in plane.strides)
        fact = f"{name} has a stride of {{}} bytes for {engine} to follow"
        yield Limit(strides, self.longest_stride, fact, "Pass a contiguous copy, or split the call.")


class Tma(_BoxEngine):
    """NVIDIA's Tensor Memory Accelerator. One lane drives it, and barriers count its bytes."""

    longest_stride, fixes_swizzle, stores_for = 2**40 - 16, True, "warp"
    gathers, clips_rows = True, False

    def obstacle(self, access: Access) -> str | None:
        return super().obstacle(access) or ("it has one dimension" if len(access.index) == 1 else None)

    def fit(self, access: Access, box: Box) -> Box | str:
        """Only the outermost dimension can be cut into several copies. Gathered runs are each one, and a lane's."""
        lengths = [box.panel_bytes // min(4, access.plane.atom_bytes), *(x.extent for x in _rows(access, box)[:-1])]
        if max(lengths) > LARGEST_BOX:
            return f"a tile of several axes is longer than {LARGEST_BOX} along one"
        if access.gathered:
            axis, _, run = access.gathered
            if len(_rows(access, box)) != 1 or run % 8 or run * box.panel_bytes < _LEAST_RUN_BYTES:
                return "its gathered rows don't come in runs"
            box = replace(box, positions=_by_lanes(Digit(axis, run, axis.size // run, REG, 1)))
        elif _can_fold(access, box):
            box = replace(box, layout=replace(box.layout, swizzle=MAX_SWIZZLE))
        return super().fit(access, box)


class Tdm(_BoxEngine):
    """AMD's Tensor Data Mover. A wave drives it, and counts its copies in order."""

    longest_stride, stores_for = 2**48 - 1, "block"

    def obstacle(self, access: Access) -> str | None:
        may_be_negative = any((access.index[d].offset or ZERO).low < 0 for d in access.dimensions)
        return super().obstacle(access) or ("its offset may be negative" if may_be_negative else None)

    def fit(self, access: Access, box: Box) -> Box | str:
        """Each matrix of a stack is a copy of its own too."""
        if not (stack := _rows(access, box)[1:]):
            return super().fit(access, box)
        if box.panels * volume(stack) > _MOST_MATRICES:
            return "the tile is a stack of too many matrices"
        return box if stack[0].stride % 128 == 0 else MISALIGNED


class CpAsync(CopyEngine):
    """NVIDIA's copies of a chunk for each lane, from any address. Each warp has half of every panel's rows."""

    fixes_swizzle, gathers, warps = True, True, 2

    def chunk_sizes(self, access: Access) -> list[int]:
        return [nbytes for nbytes in self.chunks if access.plane.dtype.bits // 8 <= nbytes <= access.plane.alignment]

    def fit(self, access: Access, box: Box) -> Box | str:
        plane, rows = access.plane, _rows(access, box)
        is_whole = divides(max(1, box.chunk_bytes // plane.atom_bytes), plane.atoms[plane.inner])
        if not is_whole or box.panel_bytes % box.chunk_bytes:
            return MISALIGNED
        if not access.gathered:
            return box
        if len(rows) != 1 or rows[0].extent % self.warps:
            return "it is gathered beside another axis"
        positions = _by_lanes(rows[0], self.warps)
        # The rows that a warp copies at once must have their addresses in one register.
        if positions.registers > 1 and volume(positions.of(LANE)) * box.panel_bytes < _LANES * box.chunk_bytes:
            return MISALIGNED
        return replace(box, positions=positions)

    def cost(self, box: Box, threads: int) -> tuple[int, int]:
        return box.layout.nbytes, 0

    def limits(self, access: Access, box: Box, name: str) -> Iterator[Limit]:
        yield from ()


class _LaneEngine(CopyEngine):
    """Each lane copies a chunk whole, from a 32-bit offset, which it finds by an element's coordinates."""

    longest_row = 2**20

    def chunk_sizes(self, access: Access) -> list[int]:
        plane = access.plane
        most = min(plane.alignment, _SCALE_BYTES if plane is access.tensor.scales else 16)
        return [nbytes for nbytes in self.chunks if plane.dtype.bits // 8 <= nbytes <= most]

    def fit(self, access: Access, box: Box) -> Box | str:
        plane, span = access.plane, sum(box.atoms[d] * access.plane.strides[d].high for d in access.dimensions)
        if span > _LONGEST_OFFSET and not (access.tensor.is_workspace or access.gathered):
            return "a stride is too long for 32-bit offsets"
        if not divides(max(1, box.chunk_bytes // plane.atom_bytes), plane.atoms[plane.inner]):
            return MISALIGNED
        if plane is not access.tensor.scales:
            return box
        # Neighbouring rows of scales go a few bytes apart, so that the narrow reads of 16 lanes meet no bank twice.
        own, rest = take(box.layout.bits.of(BIT), _SCALE_BYTES * 8 // plane.dtype.bits)
        bits = Layout(packed([*own, *sorted(rest, key=lambda digit: digit.weight > 1)], BIT, plane.dtype.bits))
        return replace(box, layout=SharedLayout(bits, box.layout.dense_bytes))

    def cost(self, box: Box, threads: int) -> tuple[int, int]:
        chunks, held = box.chunks_a_thread(threads), box.chunk_bytes // 4 * self.passes_registers
        return box.layout.padded(chunks * threads * box.chunk_bytes), chunks * (1 + held)

    def limits(self, access: Access, box: Box, name: str) -> Iterator[Limit]:
        """Only a workspace can pass this, since `fit` refuses a tensor of long strides."""
        planes, axes = access.plane.items or [access.plane], access.dimensions
        spans = tuple(sum((minimum(box.atoms[d], x.atoms[d]) * x.strides[d] for d in axes), ZERO) for x in planes)
        if not access.gathered:
            yield Limit(spans, OUT_OF_RANGE, f"{name} has tiles that span {{}} bytes", NO_PREPASS)


class DirectToShared(_LaneEngine):
    """Loads whose destination is shared memory."""

    most_in_flight = 63


class CpAsyncByAll(_LaneEngine):
    """cp.async, where no warp is set apart for it. A chunk may go anywhere, and a lane that has none stays idle."""

    gathers, issues_late = True, True

    def cost(self, box: Box, threads: int) -> tuple[int, int]:
        return box.layout.nbytes, super().cost(box, threads)[1]


class ThroughRegisters(_LaneEngine):
    """Plain loads, an iteration ahead of the stores to shared memory."""

    fewest_stages, passes_registers, gathers = 1, True, True


CP_ASYNC, CP_ASYNC_BY_ALL = CpAsync("cp.async", (16, 8, 4), 8), CpAsyncByAll("cp.async", (16, 8, 4), 5)
TMA, TDM, PLAIN = Tma("tma", (16,), 8), Tdm("tdm", (1,), 3), ThroughRegisters("plain", (16, 8, 4), 2)
