"""Draws a small kernel as text, with its arguments. Only `random.Random` decides, so a seed is the same everywhere.

No kernel's meaning depends on its tile sizes. Each of its mutants' does.

| To draw a new        | Add an entry to                       |
| -------------------- | ------------------------------------- |
| elementwise function | a table of `expressions.py`           |
| use of a whole axis  | `rearrangements.FORMS`                |
| offset or gather     | `positions.py`                        |
| loop or bound        | `loops.py`                            |
| use of a result      | `stores.EXTRAS` or `stores.RELOADS`   |
| carried reduction    | `folds.FOLDS`                         |
| shape of kernel      | `bodies.BODIES`                       |

Have it `note` its kind, and list that in `tests/fuzz/kinds.py`. The suite then runs a seed that has it.
"""

from tests.fuzz.draw import loops, positions
from tests.fuzz.draw.bodies import BODIES
from tests.fuzz.draw.draft import Draft


def draw(seed):
    draft = Draft(seed)
    name = draft.weighted({name: weight for name, (*_, weight) in BODIES.items()})
    body, draft.grid, rows, _ = BODIES[name]
    draft.note(name)
    loops.plan(draft, rows)
    body(draft)
    draft.tiles = [axis for axis in dict.fromkeys([*draft.grid, *draft.tiles]) if axis not in draft.chunks]
    _put_in_a_grid(draft)
    return draft


def _put_in_a_grid(draft):
    first = draft.outputs[0].name
    names, extents = list(draft.grid), list(draft.grid.upper())
    for at, axis in enumerate(draft.grid):
        if axis in draft.chunks:
            names[at], extents[at] = f"(_, {axis})", f"tw.chunks({axis.upper()}, {draft.chunks[axis]})"
    if draft.frame == "batch":
        names, extents = ["g", *names], [f"tw.each({first}.shape[0])", *extents]
    elif draft.frame == "ragged":
        names[0], extents[0] = "(g, m)", f"tw.ragged(M, {positions.ends(draft, 'm')})"
    lines = [f"{axis.upper()} = {size}" for axis, size in draft.sizes.items()]
    draft.enclose("\n".join([*lines, f"for {', '.join(names)} in tw.grid({', '.join(extents)}):"]))
    if draft.frame == "list":
        draft.enclose(f"for g in tw.grid(tw.each(len({first}))):")
    draft.enclose(f"def fuzzed({', '.join(draft.arguments)}):")
