"""Splits each reduction into the part within a thread and a `combine` across threads, and sinks that out of loops.

    total = total + combine(reduce(x))  in a loop    becomes    total = total + reduce(x),  and combine(total) after it

Between the two, threads that seem to hold copies of an element hold their own parts of its sum.
"""

from dataclasses import replace

from tilewright.core.layouts import Layout
from tilewright.ir.tile import Axis, Block, Op, Value
from tilewright.passes.layout.assign_layouts import registers_of
from tilewright.passes.plan import Launch, Plan


def split_reductions(launch: Launch, plan: Plan) -> None:
    for block in launch.body.blocks():
        for op in [op for op in block.ops if op.kind in ("reduce", "blockmax")]:
            axis, partial = op["axis"], replace(op.result)
            meeting = _meeting(
                registers_of(op.operands[0]), {axis: op["run"] if op.kind == "blockmax" else axis.size}, partial
            )
            op.attrs["kept"] = meeting["kept"]
            attrs = {"function": op["function"], **meeting}
            block.ops.insert(block.ops.index(op) + 1, Op("combine", [partial], op.results, op.location, attrs))
            op.results = [partial]
    definitions, users = launch.body.definitions(), launch.body.users()
    for block in launch.body.blocks():
        for op in [op for op in block.ops if op.kind == "combine"]:
            _absorb(op, block, definitions, users)
    for block in reversed(launch.body.blocks()):
        for loop in [op for op in block.ops if op.kind == "loop"]:
            for position in range(len(loop.results)):
                _sink(loop, position, block, definitions)


def _meeting(source: Layout, constancy: dict[Axis, int], result: Value) -> dict[str, object]:
    """Which threads of `source` meet to reduce runs of `constancy`, and the layout of what they then hold."""
    across, kept = source.coarsen(result.constancy).within(constancy)
    return {"source": source, "constancy": constancy, "across": across, "kept": kept}


def _absorb(combine: Op, block: Block, definitions: dict[Value, Op], users: dict[Value, list[Op | Block]]) -> None:
    """Where one reduction feeds another of its kind, threads meet only once, after both."""
    user = definitions[combine.operands[0]]
    earlier, position = definitions.get(user.operands[0]), 0
    if earlier and earlier.attrs.get("masks") == combine["function"] and len(users[earlier.result]) == 1:
        user, earlier, position = earlier, definitions.get(earlier.operands[1]), 1
    if not earlier or earlier not in block.ops or earlier.kind != "combine" or users[earlier.result] != [user]:
        return
    if earlier["function"] == combine["function"] and not set(earlier["constancy"]) & set(combine["constancy"]):
        user.operands[position] = earlier.operands[0]
        block.ops.remove(earlier)
        combine.attrs |= _meeting(earlier["source"], earlier["constancy"] | combine["constancy"], combine.result)


def _sink(loop: Op, position: int, outer: Block, definitions: dict[Value, Op]) -> None:
    (body,), users = loop.blocks, loop.blocks[0].users()
    running, start = body.parameters[position], definitions.get(loop.operands[position])
    add = definitions.get(body.yields[position])
    is_sum = add is not None and add.kind == "map" and add["function"] == "add"
    if not add or not is_sum or users[running] != [add] or users[add.result] != [body]:
        return
    (term,) = (operand for operand in add.operands if operand is not running)
    combine = definitions.get(term)
    if not combine or combine not in body.ops or combine.kind != "combine" or combine["function"] != "add":
        return
    starts_at_zero = start is not None and start.attrs.get("value") == 0
    if starts_at_zero and users[term] == [add] and set(term.axes) == set(running.axes):
        body.ops.remove(combine)
        body.substitute({term: combine.operands[0]})
        combine.results, loop.results[position] = [loop.results[position]], replace(loop.results[position])
        combine.operands = [loop.results[position]]
        outer.ops.insert(outer.ops.index(loop) + 1, combine)
        definitions[combine.result] = combine
