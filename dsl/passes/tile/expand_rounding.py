"""Writes stochastic rounding as integer arithmetic, unless the target rounds a word of such codes at once."""

from collections.abc import Callable

from tilewright.core.formats import RANGES
from tilewright.ir.launch import Launch
from tilewright.ir.ops import StochasticRound
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tile import Value
from tilewright.passes.plan import Plan

_MANTISSA_BITS = 23


def expand_rounding(launch: Launch, plan: Plan) -> None:
    if ops := [op for op in launch.body.find(StochasticRound) if op.element not in plan.target.dithers]:
        edit = Rewriter(launch.body)
        for op in ops:
            with edit.replacing(op) as build:
                _expand(op, build.map)


def _expand(op: StochasticRound, compute: Callable[..., Value]) -> None:
    (x, noise), limits = op.operands, RANGES[op.element]
    magnitude, dropped = compute("abs", x), _MANTISSA_BITS - limits.mantissa_bits
    # The least normal binade has the subnormals' step, so they are rounded there.
    lift = compute("select", compute("lt", magnitude, limits.least_normal), limits.least_normal, 0.0)
    bits = compute("add", compute("bits", compute("add", magnitude, lift)), compute("shl", noise, dropped - 8))
    rounded = compute("sub", compute("from_bits", compute("and", bits, -(2**dropped))), lift)
    signed = compute("or", compute("bits", rounded), compute("and", compute("bits", x), -(2**31)))
    compute("select", compute("eq", x, x), compute("from_bits", signed), x)
