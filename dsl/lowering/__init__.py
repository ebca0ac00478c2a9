"""Private. From a traced program to the thread IR of one target. `steps.STEPS` lists the passes in order."""


from tilewright.core.errors import Location
from tilewright.core.schedule import Schedule
from tilewright.ir.thread import Module
from tilewright.ir.tile import Program
from tilewright.lowering.launch import lower_to_threads
from tilewright.passes import plan_kernel
from tilewright.targets import Target


def lower_with(program: Program, target: Target, schedule: Schedule, location: Location | None = None) -> Module:
    """`schedule` is complete, as `choose_schedule` makes it. `location` is where its constraints were written."""
    plan = plan_kernel(program, target, schedule, location)
    parameters = [*program.parameters, *(workspace.pointer for workspace in plan.workspaces)]
    functions = [lower_to_threads(launch, plan, parameters) for launch in plan.launches]
    return Module(
        program.name, target.name, schedule, parameters, plan.workspaces, functions, plan.notes, plan.slow_paths
    )
