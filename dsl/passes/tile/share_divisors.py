"""Divides a matmul's sums by way of the reciprocal, where many have one divisor, as in `acc / total[:, None]`.

A vendor's division branches for each element, and nothing is scheduled across a branch. This one has none, and rounds
correctly unless a sum or its quotient is under 2^-100, where the sum's own last bit is no better.
It also serves a quotient that is only quantized, as in `(x / scale[:, None]).to(fp8)`, and changes no bit of that.

Scores that go on to an exponential are only multiplied by the reciprocal, which is as if they were an ulp off. So is an
exponential whose quotient is only rounded to 16 bits.
"""

from tilewright.analysis.dependences import is_only_rounded, matmul_sums
from tilewright.core.dtypes import E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, I32
from tilewright.ir.launch import Launch
from tilewright.ir.ops import Cast, Constant, Elementwise, Map, is_map
from tilewright.ir.planned_ops import Intrinsic
from tilewright.ir.rewrite import Builder, Rewriter
from tilewright.ir.tile import Block, Op, Value
from tilewright.passes.plan import Plan

_TAME = 2.0**64  # a divisor within this factor of 1 has a reciprocal that is neither subnormal nor infinite
_SHORT_RANGED = (F16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E2M1, I32)


def share_divisors(launch: Launch, plan: Plan) -> None:
    divisions = [op for op in launch.body.find(Map) if op.function == "div"]
    if not (divisions := [op for op in divisions if {*op.operands[1].axes} < {*op.operands[0].axes}]):
        return
    edit, sums = Rewriter(launch.body), matmul_sums(launch.body)
    for op in divisions:
        x, divisor = op.operands
        is_score = x in sums and not divisor.axes and _is_exponentiated(op.result, edit)
        is_weight = is_map(edit.definitions.get(x), "exp", "exp2") and is_only_rounded(op.result, edit.users)
        if is_score or is_weight:
            with edit.replacing(op) as build:
                _times_reciprocal(x, divisor, edit, build)
        elif (x in sums or _is_flushed(op.result, edit)) and plan.target.has_shortcuts:
            with edit.replacing(op) as build:
                build.effect(Intrinsic("div", "shared_div"), op.operands)


def _is_exponentiated(value: Value, edit: Rewriter) -> bool:
    found = [value]
    for own in found:
        users = [op for op in edit.users[own] if isinstance(op, Elementwise)]
        if any(is_map(op, "exp", "exp2") for op in users):
            return True
        found += [op.result for op in users if op.result not in found]
    return False


def _is_flushed(value: Value, edit: Rewriter) -> bool:
    """Whether it is only rounded, perhaps after a clamp, to types in which anything under 2^-30 is zero."""

    def flushes(op: Op | Block) -> bool:
        if is_map(op, "min", "max"):
            return _is_flushed(op.result, edit)
        return is_map(op, "round") or (isinstance(op, Cast) and op.result.dtype in _SHORT_RANGED)

    return all(map(flushes, edit.users[value]))


def _times_reciprocal(x: Value, divisor: Value, edit: Rewriter, build: Builder) -> Value:
    source = edit.definitions.get(divisor)
    if not (is_map(source, "sqrt") or (isinstance(source, Constant) and 1 / _TAME < abs(source.value) < _TAME)):
        size = build.map("abs", divisor)
        scale = build.map("select", build.map("lt", _TAME, size), 1 / _TAME, 1.0)
        scale = build.map("select", build.map("lt", size, 1 / _TAME), _TAME, scale)
        x, divisor = build.map("mul", x, scale), build.map("mul", divisor, scale)
    return build.map("mul", x, build.map("div", 1.0, divisor))
