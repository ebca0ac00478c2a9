"""Checks the tile IR: every value is defined before its uses, every axis is in scope, and every type rule holds."""

from collections.abc import Callable

from tilewright.core.dtypes import BOOL, BYTES, F32, I32, I64
from tilewright.core.errors import CompilerBug
from tilewright.core.layouts import SharedLayout
from tilewright.ir.tile import FUNCTIONS, Axis, Block, Op, Value, joined_axes


def _alike(first: list[Value], second: list[Value]) -> bool:
    return [(x.dtype, set(x.axes)) for x in first] == [(x.dtype, set(x.axes)) for x in second]


def _has_axes(value: Value, axes: tuple[Axis, ...], without: Axis | None = None) -> bool:
    return set(value.axes) == set(axes) - {without} and len(set(value.axes)) == len(value.axes)


def _map(op: Op) -> bool:
    count, dtypes, result = FUNCTIONS[op["function"]]
    is_select = op["function"] == "select"
    (dtype, *others) = {operand.dtype for operand in op.operands[is_select:]}
    typed = not others and dtype in dtypes and op.result.dtype == (result or dtype)
    condition = not is_select or op.operands[0].dtype == BOOL
    return len(op.operands) == count and typed and condition and _has_axes(op.result, joined_axes(op.operands))


def _cast(op: Op) -> bool:
    (source,), result = op.operands, op.result
    ends = {source.dtype, result.dtype}
    needed = {I32 if dtype in BYTES else F32 if dtype.is_float else dtype for dtype in ends}
    direct = len(ends) == 1 or needed <= ends
    return direct and set(source.axes) <= set(result.axes)


def _indexed(op: Op) -> bool:
    plane = op.attrs.get("plane", op["tensor"].data)
    positions = sum(entry.axis is None for entry in op["index"])
    integers = all(position.dtype in (I32, I64) for position in op.positions)
    return len(op["index"]) == len(plane.shape) and positions == len(op.positions) and integers


def _load(op: Op) -> bool:
    dtype = op["plane"].dtype if "plane" in op.attrs else F32 if op["tensor"].scales else op["tensor"].data.dtype
    return _indexed(op) and op.result.dtype == dtype and _has_axes(op.result, op.accessed_axes)


def _store(op: Op) -> bool:
    value = op.operands[0]
    return (
        _indexed(op)
        and value.dtype == op.attrs.get("plane", op["tensor"].data).dtype
        and set(value.axes) <= set(op.accessed_axes)
    )


def _sum(op: Op, axis: Axis, factors: list[Value]) -> bool:
    return all(axis in x.axes for x in factors) and _has_axes(op.result, joined_axes(factors), without=axis)


def _mma(op: Op) -> bool:
    tiling, (a, b, *scales), acc = op["tiling"], op.multiplied, op.added
    if not all(_alike([x], [Value(tiling.instruction.scaling.dtype, y.axes)]) for x, y in zip(scales, (a, b))):
        return False
    if "sums" in op.attrs:
        return not (op.results or acc) and all(isinstance(x.layout, SharedLayout) for x in op.operands)
    typed = (a.dtype, b.dtype) == tiling.instruction.dtypes and _alike(acc[:1], op.results[: len(acc)])
    return typed and _has_axes(a, (tiling.rows, *tiling.runs, tiling.k)) and _sum(op, tiling.k, [a, b])


def _moved(op: Op, *, into_shared: bool) -> bool:
    ends = [isinstance(x.layout, SharedLayout) for x in (op.operands[0], op.result)]
    return _alike(op.operands, op.results) and ends == [not into_shared, into_shared]


RULES: dict[str, Callable[[Op], bool]] = {
    "grid": lambda op: not op.results and not op.blocks[0].yields,
    "loop": lambda op: all(_alike(op.results, x) for x in (op.operands, op.blocks[0].parameters, op.blocks[0].yields)),
    "if": lambda op: _alike(op.operands, [Value(BOOL)]) and all(_alike(op.results, b.yields) for b in op.blocks),
    "constant": lambda op: not op.operands,
    "scalar": lambda op: _alike(op.results, [Value(op["expr"].type)]),
    "bind": lambda op: _alike(op.operands, [Value(I32)]),
    "pick": lambda op: bool(op["tensor"].items) and not op.operands[0].axes,
    "index": lambda op: _alike(op.results, [Value(I32, () if op["axis"].each else (op["axis"],))]),
    "load": _load,
    "store": _store,
    "map": _map,
    "cast": _cast,
    "reduce": lambda op: op.result.dtype == op.operands[0].dtype and _sum(op, op["axis"], op.operands),
    "blockmax": lambda op: _alike(op.operands, op.results) and op.result.dtype == F32 and op["axis"] in op.result.axes,
    "dot": lambda op: op.result.dtype == F32 and _sum(op, op["axis"], op.operands),
    "relabel": lambda op: _has_axes(op.result, (*(x for x in op.operands[0].axes if x not in op["old"]), *op["new"])),
    # Codes times scales, and times `decoder.gain` if there is a decoder.
    "decode": lambda op: len(op.operands) == 2 and all(_has_axes(op.result, x.axes) for x in op.operands),
    # Its operand at the current tile's first coordinate along `axis`.
    "first": lambda op: op.result.dtype == op.operands[0].dtype and _sum(op, op["axis"], op.operands),
    # At each element, a multiple of the sum of its operands' matmuls over the aligned `run` that holds it. A `reduce`
    # with that `run` counts each such sum once.
    "code_dot": lambda op: op.result.dtype == F32 and _has_axes(op.result, joined_axes(op.operands)),
    # Finishes a `reduce` across the threads of `source`.
    "combine": lambda op: _alike(op.operands, op.results),
    # Its operand, which a launch of its own is to compute.
    "ahead": lambda op: _alike(op.operands, op.results),
    # A matmul by `tiling`. See `Op.multiplied` and `Op.added`.
    "mma": _mma,
    # The sums of its operands over the blocks of a cluster.
    "exchange": lambda op: _alike(op.operands, op.results),
    # A load into a slot of `ring`, and the end of that slot's use.
    "fetch": lambda op: _load(op) and isinstance(op.result.layout, SharedLayout),
    "release": lambda op: not op.operands and not op.results,
    # A producer's use of a slot starts and ends.
    "acquire": lambda op: not op.operands and not op.results,
    "publish": lambda op: not op.operands and not op.results,
    # The `sums` that the multiplies since the ring's `acquire` have left in tensor memory. Zero if there were none.
    "collect": lambda op: not op.operands and op.result.dtype == F32,
    # From registers to shared memory, and back.
    "stash": lambda op: _moved(op, into_shared=True),
    "read": lambda op: _moved(op, into_shared=False),
    # Global accesses before it precede those after it.
    "sync": lambda op: not op.operands and not op.results,
}


def verify(body: Block, when: str) -> None:
    def visit(block: Block, values: set[Value], axes: set[Axis | None], parent: Op | None) -> None:
        def require(holds: bool, op: Op, fact: str) -> None:
            if not holds:
                remedy = "This is a fault in tilewright. Please report it with the kernel."
                raise CompilerBug(f"The IR is broken {when}: `{op.kind}` {fact}.", remedy, op.location)

        values = values | set(block.parameters)
        for op in block.ops:
            require(values.issuperset(op.operands), op, "uses a value that isn't defined there")
            require(op.kind in RULES and RULES[op.kind](op), op, "breaks its type rule")
            own = {axis.parent or axis for axis in joined_axes(op.results)}
            require(all(axis.whole or axis in axes for axis in own), op, "has an axis that isn't in scope")
            for inner in op.blocks:
                visit(inner, values, axes | set(op.attrs.get("axes") or [op.attrs.get("axis")]), op)
            values.update(op.results)
        if parent:
            require(values.issuperset(block.yields), parent, "yields a value that isn't defined there")

    visit(body, set(), set(), None)
