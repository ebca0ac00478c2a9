"""A call of an operator with its check, and the ways to run it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from tests.support.devices import to_device
from tilewright.cli.calls import diverted


@dataclass
class Call:
    op: Callable
    args: list
    kwargs: dict
    check: Callable  # is given the result, and then the arguments as the call left them, all on the CPU

    def run(self, op=None):
        self.check((op or self.op)(*self.args, **self.kwargs), *self.args, **self.kwargs)

    def simulate(self, arch):
        with diverted(lambda call: call.simulate(arch)):
            self.run()

    def sources(self, arch):
        found = []
        with diverted(lambda call: found.append(call.source(arch))):
            self.op(*self.args, **self.kwargs)
        return found


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: to_device(tensor, device), tree)
