"""Gives a loop two stages where one matmul feeds another, so that the threads' work between them hides behind both.

    s = mma(q, k[j])                        stage 0:  s = mma(q, k[j])
    p, decay = softmax(s)         becomes   stage 1:  acc = mma(p, v[j - 1], acc * decay)    # of the iteration before
    acc = mma(p, v[j], acc * decay)         stage 0:  p, decay = softmax(s)

Stage 1 has the last matmuls, all that depends on them in this iteration or a later one, and their loads. What it takes
from stage 0 is carried, unless it can be computed again. No sum changes its order. `expand_loops` writes the prologue
and the epilogue, once everything else is decided.
"""

from dataclasses import replace

from tilewright.analysis.dependences import Dependences
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Bind, Cast, Load, Loop, Pick, Store
from tilewright.ir.planned_ops import AsyncLoad, Barrier, Mma, Stage, Unset
from tilewright.ir.rewrite import Builder, Rewriter, copy_ops
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.plan import Plan


def skew_loops(launch: Launch, plan: Plan) -> None:
    for loop in launch.body.find(Loop) if plan.schedule.overlap is not False else ():
        (body,) = loop.blocks
        if loop.split > 1:  # a prologue and an epilogue are those of the whole range
            continue
        if len(body.own(Mma)) > 1 and _may_reorder(body, launch) and _Skew(loop).apply(launch):
            plan.note(loop, f"the last matmul of the loop over {loop.axis} runs an iteration late, beside the first")
            if (one := body.own(Mma)[0].tiling.instruction).unit.is_asynchronous and launch.warps > one.warps:
                launch.turns = launch.warps // one.warps


def _may_reorder(body: Block, launch: Launch) -> bool:
    stores, stored = body.own(Store), launch.stored()
    return (
        not any(op.blocks or isinstance(op, Pick | Barrier) for op in body.ops)
        and all(op.is_repeatable(stored) for op in body.own(Load))
        and not any(x.may_overlap(y) for i, x in enumerate(stores) for y in stores[:i])
    )


class _Skew:
    def __init__(self, loop: Loop) -> None:
        self.loop, (self.body,) = loop, loop.blocks
        self.graph = graph = Dependences(self.body)
        mmas = self.body.own(Mma)
        self.first = [x for x in mmas if any(graph.feeds(x, y) for y in mmas)]
        self.last = [y for y in mmas if y not in self.first and any(graph.feeds(x, y) for x in mmas)]
        self.carried = dict(zip(self.body.parameters, self.body.yields, strict=True))
        # These give the same whenever they run, so each stage can have its own.
        fixed = {*mmas, *self.body.own(Store), *graph.after([*self.carried, *(op.result for op in mmas)])}
        self.free = {op for op in self.body.ops if op not in fixed}
        self.late, self.late_values = self._close(set(self.last))

    def _close(self, late: set[Op]) -> tuple[set[Op], set[Value]]:
        """Adds what follows those, and the stores to shared memory that they read, since only registers are carried."""
        values: set[Value] = set()
        while True:
            known = len(late), len(values)
            values |= {value for op in late for value in op.results}
            values |= {parameter for parameter, final in self.carried.items() if final in values}
            shared = (self.graph.definitions.get(x) for op in late for x in op.operands if x.is_shared)
            late |= self.graph.after(values) | {op for op in shared if op and op not in self.free}
            if known == (len(late), len(values)):
                return late, values

    def _free_inputs(self, ops: set[Op]) -> list[Op]:
        return self.graph.before(x for op in ops for x in self.graph.inputs(op) if x in self.free)

    def apply(self, launch: Launch) -> bool:
        body, graph, binds = self.body, self.graph, self.graph.before(self.body.own(Bind))
        early = {op for op in body.ops if op not in self.late and op not in self.free}
        early.update(self._free_inputs(early), graph.before(filter(self.free.__contains__, self._yielders())))
        again = self._free_inputs(self.late)
        is_copied_twice = any(isinstance(op, AsyncLoad) and op in early for op in again)
        if not self.last or self.late.intersection(self.first) or is_copied_twice or not self.free >= {*binds}:
            return False
        leading, trailing = set(graph.before(self.first)), set(graph.before(self.last))
        late = [op for op in body.ops if op in self.late or op in again]
        own: dict[Value, Value] = {}
        copies = dict(zip(late, copy_ops(late, own), strict=True))
        sections = [
            [op for op in body.ops if op in early and op in leading],
            [copies[op] for op in late if op in trailing],
            [op for op in body.ops if op in early and op not in leading],
            [copies[op] for op in late if op not in trailing],
        ]
        for load in Block([*copies.values()]).own(AsyncLoad):
            load.lag = 1
        self._yield_in_stages(sections, own)
        self._hand_on(sections, {*self.carried, *(x for op in early for x in op.results)} - self.late_values, launch)
        body.ops = []
        for number, section in enumerate(sections):
            # Offsets follow the tile, so each section binds them anew.
            body.ops += [Stage(self.loop.axis, number % 2, location=self.loop.location), *copy_ops(binds, {}), *section]
        return True

    def _yielders(self) -> list[Op]:
        return [op for op in map(self.graph.definitions.get, self.body.yields) if op]

    def _yield_in_stages(self, sections: list[list[Op]], own: dict[Value, Value]) -> None:
        """A carried value moves on only if the stage that makes it runs, so one of them must."""
        for i, value in enumerate(self.body.yields):
            is_late = value in self.late_values
            if value not in self.graph.definitions:
                self.body.yields[i] = self._copy(value, sections[2 + is_late])
            elif is_late:
                self.body.yields[i] = own[value]

    def _hand_on(self, sections: list[list[Op]], early: set[Value], launch: Launch) -> None:
        loop, body, late = self.loop, self.body, [*sections[1], *sections[3]]
        for value in dict.fromkeys(x for op in late for x in op.operands if x in early):
            with Rewriter(launch.body).before(loop) as build:
                loop.operands.append(build.add(Unset(), [], replace(value)))
            loop.results.append(replace(value))
            body.parameters.append(handed := replace(value))
            body.yields.append(self._copy(value, sections[2]) if value in self.carried else value)
            for op in late:
                op.operands = [handed if x is value else x for x in op.operands]
        # The registers of a tile that is handed on are in use until the last matmul ends, so it is rounded last.
        used = {value for op in sections[2] for value in op.operands}
        sections[2].sort(key=lambda op: isinstance(op, Cast) and op.result not in used)

    def _copy(self, value: Value, section: list[Op]) -> Value:
        return Builder(section, self.loop.location).add(Cast(), [value], replace(value))
