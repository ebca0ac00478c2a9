"""Draws constraints for a schedule, and repairs those that the compiler refuses."""

import math
import random
import re

import tilewright as tw

MOST_STEPS = 400  # tiles times warps, since the simulator takes its time over each
_WORDS = "stream_k", "prepass", "pair", "cluster", "split_k", "stages", "warps", "engine", "swap", "overlap", "realign"
_WORDS += ("unroll",)


def _draw_plain(rng, draft, target):
    sizes = (1, 8, 8, 16, 32, 48, 64, 128, 256)[: 7 if draft.is_small else None]
    constraints = {axis: rng.choice(sizes) for axis in draft.tiles if rng.random() < 0.6}
    return constraints | ({"warps": rng.choice(target.warps)} if rng.random() < 0.4 else {})


def _draw_for_matrices(rng, draft, target):
    """Mostly large tiles, since the compiler's own choice for a small problem is a small one."""
    least, swap = target.instructions[0], "n" in draft.grid and rng.random() < 0.35
    rows, columns = ("n", "m") if swap else ("m", "n")
    sizes = dict.fromkeys("kj", (16, 32, 48, 64, 64, 64, 64, 96, 128, 128, 256))
    sizes[rows] = [size for size in (16, 32, 48, 64, 64, 96, 128, 128, 128, 192, 256) if size % least.rows == 0]
    sizes[columns] = [x for x in (8, 16, 32, 48, 64, 96, 112, 128, 128, 192, 256) if x % least.columns == 0]
    if "j" in draft.grid:  # it shares the rows with m
        sizes |= {"j": (1, 2, 4, 8), "m": (8, 16, 32, 64)}
    constraints = {
        axis: rng.choice(sizes[axis]) for axis in draft.tiles if rng.random() < (0.5 if axis in "kj" else 0.85)
    }
    if rng.random() < 0.6:
        constraints["swap"] = swap
    if rng.random() < 0.25:
        constraints["warps"] = rng.choice([warps for warps in target.warps if warps % least.warps == 0 and warps <= 16])
    if rng.random() < 0.4:
        constraints["stages"] = rng.choice((1, 2, 2, 3, 4, 5))
    if target.max_cluster > 1 and rng.random() < 0.35:
        constraints[rng.choice(("cluster", "split_k"))] = rng.choice((2, 2, 2, 4, 8))
    elif target.tensor_columns and rng.random() < 0.3:
        constraints["pair"] = True
    if rng.random() < 0.5:
        constraints["prepass"] = tuple(name for name in draft.operands if rng.random() < 0.3)
    return constraints


def _count_steps(draft, constraints):
    tiles = math.prod(-(-draft.extents[0][axis] // constraints.get(axis, 128)) for axis in draft.tiles)
    return tiles * constraints.get("warps", 4) * (1 if draft.frame == "plain" else draft.groups)


def _with_realigned_rows(rng, draft, constraints):
    """Tiles of one row, which the compiler itself chooses only for rows that are longer than any drawn."""
    tiles = {axis: 1 if axis == "m" else rng.choice((32, 48, 64, 256)) for axis in draft.tiles}
    wanted = constraints | tiles | {"warps": rng.choice((1, 1, 2)), "realign": True}
    return wanted if _count_steps(draft, wanted) <= MOST_STEPS else constraints


def draw_constraints(draft, target):
    """Some are empty on purpose, since the compiler's own schedule is the one that most calls get."""
    rng, constraints = random.Random(f"{draft.seed} {target.name}"), {}
    if rng.random() < 0.15:
        return constraints
    while not constraints or _count_steps(draft, constraints) > MOST_STEPS:
        constraints = (_draw_for_matrices if draft.has_matrices else _draw_plain)(rng, draft, target)
    if len(target.engines) > 1 and rng.random() < 0.3:
        constraints["engine"] = rng.choice([engine.name for engine in target.engines])
    if rng.random() < 0.25:  # where no cluster can share it, by way of a workspace
        constraints["split_k"] = rng.choice((2, 3, 5))
    if draft.has_matrices and rng.random() < 0.2:
        constraints["overlap"] = rng.random() < 0.5
    if draft.has_matrices and "k" in draft.tiles and "cluster" not in constraints and rng.random() < 0.2:
        constraints["stream_k"] = rng.choice((2, 3, 7))
    if not (draft.has_matrices or draft.aligned) and rng.random() < 0.4:
        constraints = _with_realigned_rows(rng, draft, constraints)
    if not draft.has_matrices and rng.random() < 0.5:
        constraints["unroll"] = rng.choice((2, 3, 4))
    return constraints | {
        axis: constraints[axis] + -constraints[axis] % run for axis, run in draft.runs.items() if axis in constraints
    }


def _repaired(constraints, error):
    """Less one constraint: the first that the error names, or else the largest tile."""
    named = [word for word in _WORDS if word in constraints and re.search(rf"\b{word}\b", error.fact)]
    tiles = sorted(constraints.keys() - _WORDS, key=lambda axis: (-constraints[axis], axis))
    dropped = [*named, *tiles, *constraints][0]
    return {name: value for name, value in constraints.items() if name != dropped}


def grant(kernel, arch, constraints, arguments):
    """The kernel with as many of the constraints as it can have, and those constraints."""
    while True:
        scheduled = kernel._with_schedule(arch, **constraints)
        try:
            scheduled._lower(arch, arguments, {})
        except tw.ScheduleError as error:
            if not constraints:
                raise
            assert error.location and error.fact and error.remedy, f"an incomplete error: {error}"
            constraints = _repaired(constraints, error)
        else:
            return scheduled, constraints
