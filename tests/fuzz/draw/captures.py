"""Draws a number that the kernel reaches through its globals, and that changes between two calls."""

import argparse
import collections
import dataclasses
import types

import torch


@dataclasses.dataclass(slots=True)
class Base:
    scale: float = 0.0


@dataclasses.dataclass(slots=True)
class Derived(Base):
    other: int = 0


# What holds the number, and the text that names the number there.
HOLDERS = {
    "global": (float, "{}"),
    "list item": (lambda: [0.0], "{}[0]"),
    "nested item": (lambda: {"groups": [{}]}, "{}['groups'][0]['scale']"),
    "UserDict item": (collections.UserDict, "{}['scale']"),
    "namespace attribute": (types.SimpleNamespace, "{}.scale"),
    "argparse attribute": (argparse.Namespace, "{}.scale"),
    "inherited slot": (Derived, "{}.scale"),
    "class attribute": (lambda: type("Settings", (), {}), "{}.scale"),
    "layer attribute": (lambda: torch.nn.LayerNorm(1), "{}.eps"),
}


@dataclasses.dataclass(frozen=True)
class Capture:
    holder: str
    values: tuple[float, float]  # at the first call, and from then on

    def put(self, names, name, call):
        """Sets the number among the globals `names`, in the same holder as before if there is one."""
        make, text = HOLDERS[self.holder]
        names.setdefault(name, make())
        exec(f"{text.format(name)} = {self.values[call]}", names)


def captured(draft):
    holder, name = draft.pick(*HOLDERS), f"STATE{len(draft.captures)}"
    draft.captures[name] = Capture(holder, tuple(draft.rng.sample((0.5, -1.25, 0.75, 2.0), 2)))
    draft.note("changed capture", f"changed {holder}")
    return HOLDERS[holder][1].format(name)
