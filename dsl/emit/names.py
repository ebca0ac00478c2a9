"""Legal, distinct identifiers that stay as close to the author's as they can."""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tilewright.ir.thread import Instruction

# How a helper's name shows a number: by its attribute, or else by instruction and attribute. Any other stands alone.
_SHOWN = {"n": "n{}", "k": "k{}", "rank": "{}d", "count": "x{}", "block": "block{}", "columns": "{}_columns"}
_SHOWN |= {"rows": "{}_rows", "interval": "padded{}", "bits": "b{}", "threads": "{}_threads", "blocks": "{}_blocks"}
_SHOWN |= {"first": "after{}", "reads": "{}_reads", "multiplies": "{}_multiplies"}
_SHOWN |= {"tma_load blocks": "multicast{}", "set_registers count": "{}"}


def helper_name(step: Instruction) -> str:
    """One for each variant of an instruction: `wgmma_n128_f16_a_registers`, `tma_load_2d_multicast2`."""
    usual = {"blocks": 1, "interval": 0, "b_dtype": step.attrs.get("dtype")}
    words = (
        key if value is True else _SHOWN.get(f"{step.name} {key}", _SHOWN.get(key, "{}")).format(value)
        for key, value in step.attrs.items()
        if value is not False and (key not in usual or value != usual[key])
    )
    return "_".join([step.name, *words])


def identifier(hint: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter."""
    spelled = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):x}", hint)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
    if len(name) > 64:  # a line can't be folded within a name, and names that are made of one differ at their ends
        name = name[:32].rstrip("_") + name[-32:]
    return name if name[:1].isalpha() else f"x{name}"


class Names:
    """A name is never shadowed, and is free again when its scope ends.

    In Python a name outlives an `inline` scope: an unrolled loop, or a `with`. A run-time loop or branch that set it
    again would carry it, so such a name is free again only outside those.
    """

    def __init__(self, reserved: Iterable[str], *, leaks: bool) -> None:
        self._leaks = leaks
        self._scopes: list[set[str]] = [set(reserved)]
        self._leaked: list[set[str]] = [set()]
        self._given: dict[object, str] = {}
        self._least_free = ChainMap[str, int]()  # no smaller suffix of that name is free in this scope

    def __getitem__(self, thing: object) -> str:
        return self._given[thing]

    def give(self, thing: object, hint: str) -> str:
        base, taken = identifier(hint), (*self._scopes, *self._leaked[:-1])
        for number in itertools.count(self._least_free.get(base, 1)):
            name = self._given[thing] = f"{base}_{number}" if number > 1 else base
            if not any(name in names for names in taken):
                break
        self._least_free[base] = number + 1
        self._scopes[-1].add(name)
        return name

    @contextmanager
    def scope(self, *, inline: bool = False) -> Iterator[None]:
        self._scopes.append(set())
        self._least_free.maps.insert(0, {})
        if not inline:
            self._leaked.append(set())
        yield
        names, _ = self._scopes.pop(), self._least_free.maps.pop(0)
        if not inline:
            self._leaked.pop()
        elif self._leaks:
            self._leaked[-1] |= names
