"""Lowers a finished plan to the thread IR: what one thread of each launch runs. It decides nothing.

`control` has the table of operations. `mma` has a module for each kind of matrix unit, and `copy` one for each engine.
"""

from functools import partial

from tilewright.ir.printer import dump, print_statements
from tilewright.ir.program import Program
from tilewright.ir.thread import Module
from tilewright.lowering.launch import lower_to_threads
from tilewright.passes.plan import Plan


def lower(program: Program, plan: Plan) -> Module:
    parameters = [*program.parameters, *(workspace.pointer for workspace in plan.workspaces)]
    functions = [lower_to_threads(launch, plan, parameters) for launch in plan.launches]
    for function in functions:
        dump(f"{function.name}, lowered", partial(print_statements, function.body))
    return Module(program.name, plan.target.name, plan.schedule, parameters, plan.workspaces, functions)
