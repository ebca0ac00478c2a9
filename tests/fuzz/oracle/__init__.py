"""Runs a kernel's text on bounds instead of numbers. None of it uses the compiler.

An element's bounds hold every result that the language's arithmetic may give, in any order of summation. So they are at
once the reference and the tolerance.

    expected = Expectation(lambda tw: define(text, tw), {"x": x, "y": y})  # reads x and y, and changes neither
    kernel(x, y)
    expected.check({"x": x, "y": y})

A new operation is a method in `tiles.py` or an entry in `ranges.language`, with its bounds from `floats.py`,
`integers.py`, `bits.py` or `orders.py`.
"""

import numpy as np
import torch

import tilewright as tw
from tests.fuzz.oracle.memory import Cells, Memory, ScaledMemory
from tests.fuzz.oracle.ranges import language
from tests.fuzz.oracle.tiles import lift


def tensors_in(arguments):
    """By name, with a list's items one by one."""
    found = {}
    for name, argument in arguments.items():
        if isinstance(argument, list):
            found |= {f"{name}[{position}]": item for position, item in enumerate(argument)}
        elif isinstance(argument, torch.Tensor | tw.Scaled):
            found[name] = argument
    return found


class Expectation:
    """What a call may leave in memory. `tile` is the size of all tiles; with none, each covers its extent.

    If rows have bounds of their own, `rows` is their place in the grid, counted from its end.
    """

    def __init__(self, define, arguments, tile=None, rows=None):
        memories, storages = {}, {}

        def model(argument):
            if isinstance(argument, list):
                return [model(item) for item in argument]
            if isinstance(argument, tw.Scaled):
                return memories.setdefault(id(argument), ScaledMemory(argument))
            if isinstance(argument, torch.Tensor):
                cells = storages.setdefault(argument.untyped_storage().data_ptr(), Cells.under(argument))
                return memories.setdefault(id(argument), Memory.of(argument, cells))
            # Python's own integers never wrap, which is the rule for arithmetic on shapes and offsets.
            return argument if type(argument) is int else lift(argument)

        with np.errstate(all="ignore"):
            models = [model(argument) for argument in arguments.values()]
            define(language(tile, rows))(*models)
        self.memories = {name: memories[id(tensor)] for name, tensor in tensors_in(arguments).items()}

    @property
    def outputs(self):
        return {name: memory for name, memory in self.memories.items() if memory.written.any()}

    def check(self, arguments):
        """Raises unless what was stored is within its bounds, and every other byte is as it was."""
        for name, tensor in tensors_in(arguments).items():
            with np.errstate(all="ignore"):
                self.memories[name].check(name, tensor)
