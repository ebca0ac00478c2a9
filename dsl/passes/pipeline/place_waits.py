"""Waits for each asynchronous matmul as late as can be, and counts the instructions that may then still be running.

A wait comes before whatever reads the result or refills an operand's registers, before any control flow, and at the end
of the block. A slot that a running matmul reads is released only after its wait.
"""

from tilewright.analysis.registers import fused_inputs
from tilewright.ir.launch import Launch, Ring
from tilewright.ir.planned_ops import Await, Mma, Release, copy_behind
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Block, Op
from tilewright.passes.plan import Plan


def place_waits(launch: Launch, plan: Plan) -> None:
    body = launch.roles[0].body
    if any(op.is_asynchronous for op in body.find(Mma)):
        edit = Rewriter(body)
        for block in body.blocks():
            if all(op.is_read for op in block.own(Await)):  # or else its matmuls run on into the next iteration
                _Waits(block, edit).place()


class _Waits:
    def __init__(self, block: Block, edit: Rewriter) -> None:
        self.block, self.edit = block, edit
        self.running: list[Mma] = []
        self.due: list[tuple[Release, Mma]] = []  # each with the last matmul that reads its slot

    def place(self) -> None:
        ops, self.block.ops = self.block.ops, []
        for op in ops:
            if isinstance(op, Release) and (readers := [x for x in self.running if self._reads_slot(x, op.ring)]):
                self.due.append((op, readers[-1]))
                continue
            if not op.is_fused:
                self._wait([mma for mma in self.running if self._must_precede(mma, op)])
            self.block.ops.append(op)
            if isinstance(op, Mma) and op.is_asynchronous:
                self.running.append(op)
        self._wait(self.running)

    def _reads_slot(self, mma: Mma, ring: Ring) -> bool:
        loads = (copy_behind(value, self.edit.definitions) for value in mma.multiplied)
        return any(load and load.ring is ring for load in loads)

    def _must_precede(self, mma: Mma, op: Op) -> bool:
        if op.blocks or (isinstance(op, Mma) and not op.is_asynchronous):
            return True
        if isinstance(op, Mma) and self.edit.users[mma.result] == [op] and op.added[:1] == mma.results:
            return (op.tiling.instruction, op.tiling.acc) != (mma.tiling.instruction, mma.tiling.acc)
        carried = zip(self.block.parameters, self.block.yields, strict=False)
        refills = any(parameter in mma.multiplied and value in op.results for parameter, value in carried)
        return refills or mma.result in fused_inputs(op, self.edit.definitions)[0]

    def _wait(self, needed: list[Mma]) -> None:
        if not needed:
            return
        count = self.running.index(needed[-1]) + 1
        ended, self.running = self.running[:count], self.running[count:]
        # A sum that the next matmul has taken over is that one's result by now.
        taken = {x for mma in (*ended, *self.running) for x in mma.added[:1] if self.edit.users[x] == [mma]}
        results = [mma.result for mma in ended if mma.result not in taken]
        pending = sum(len(mma.subtiles) for mma in self.running)
        wait = Await(pending, is_read=bool(results), location=ended[-1].location)
        wait.operands = results or ended[-1].results[:]
        self.block.ops += [wait, *(release for release, mma in self.due if mma in ended)]
        self.due = [(release, mma) for release, mma in self.due if mma not in ended]
