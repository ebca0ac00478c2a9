"""Interprets the operations that move elements along an axis: reshapes, slices, gathers, sorts and scans."""

import math

import numpy as np

from tilewright.interpret.memory import Array
from tilewright.interpret.state import State, arranged
from tilewright.ir import ops
from tilewright.ir.tile import Axis, Value


class Rearrangements(State):
    def run_relabel(self, op: ops.Relabel) -> Array:
        kept = [axis for axis in op.result.axes if axis not in op.new]
        x = self.get(op.operands[0], (*kept, *op.old))
        x = x.reshape(*self.shape(kept), math.prod(self.shape(op.old)))
        # A last segment that is cut short is filled with zeros, which joining removes.
        length = math.prod(self.shape(op.new))
        x = np.pad(x, [(0, 0)] * len(kept) + [(0, max(0, length - x.shape[-1]))])[..., :length]
        return arranged(x.reshape(self.shape(own := [*kept, *op.new])), own, op.result.axes)

    def _along(self, value: Value, axis: Axis) -> tuple[Array, list[Axis]]:
        """The value with `axis` last, and its other axes."""
        others = [other for other in value.axes if other is not axis]
        return np.broadcast_to(self.get(value, (*others, axis)), self.shape([*others, axis])), others

    def run_slice(self, op: ops.Slice) -> Array:
        (source,), axes = op.operands, op.result.axes
        if not op.old:
            return np.broadcast_to(self.get(source, axes), self.shape(axes))
        (x, others), new = self._along(source, op.old), [op.new] if op.new else []
        positions = op.start + op.step * np.arange(math.prod(self.shape(new))).reshape(self.shape(new))
        return arranged(np.asarray(x.take(positions, -1, mode="clip")), [*others, *new], axes)

    def run_gather(self, op: ops.Gather) -> Array:
        (x, others), axes = self._along(op.operands[0], op.axis), op.result.axes
        positions, length = self.get(op.operands[1], axes), x.shape[-1]
        x = np.pad(x, [(0, 0)] * len(others) + [(0, 1)])
        index = [arranged(np.arange(count), [axis], axes) for axis, count in zip(others, x.shape)]
        return np.asarray(x[*index, np.where((positions >= 0) & (positions < length), positions, length)])

    def run_sort(self, op: ops.Sort) -> Array:
        x, others = self._along(op.operands[0], op.axis)
        if op.is_descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]
        else:
            order = np.argsort(x, stable=True)
        order = order[..., : len(self.positions(op.new))]
        result = order.astype(np.int32) if op.gives_positions else np.take_along_axis(x, order, -1)
        return arranged(result, [*others, op.new], op.result.axes)

    def run_scan(self, op: ops.Scan) -> Array:
        (x, others), earlier = self._along(op.operands[0], op.axis), self.running_sums.get(op.axis, {})
        # Floats are summed in fp64, since a long fp32 sum that is taken in turn drifts more than any GPU's order.
        sums = np.cumsum(x, -1, np.float64 if x.dtype.kind == "f" else x.dtype)
        sums = sums + earlier[op] if op in earlier else sums
        earlier[op] = sums[..., -1:]
        return arranged(sums.astype(x.dtype), [*others, op.axis], op.result.axes)
