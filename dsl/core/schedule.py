"""A schedule: every choice that may change a kernel's speed and the order of its additions, and nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Self

from tilewright.core.errors import Location, ScheduleError


@dataclass(frozen=True)
class Schedule:
    """What is None, or missing from `tiles`, is left to the compiler. docs/schedules.md gives the meanings."""

    tiles: Mapping[str, int] = field(default_factory=dict)
    warps: int | None = None
    stages: int | None = None
    cluster: int | None = None
    split_k: int | None = None
    swap: bool | None = None
    prepass: tuple[str, ...] | None = None
    engine: str | None = None
    pair: bool | None = None
    overlap: bool | None = None
    realign: bool | None = None
    stream_k: int | None = None
    unroll: int | None = None

    @classmethod
    def parse(cls, choices: Mapping[str, object], location: Location | None) -> Self:
        """The schedule that an author's keywords spell."""
        for name, value in choices.items():
            if name in ("swap", "pair", "overlap", "realign"):
                legal, wanted = isinstance(value, bool), "True or False"
            elif name == "engine":
                legal, wanted = isinstance(value, str), 'a name, such as "plain"'
            elif name == "prepass":
                legal = isinstance(value, tuple | list) and all(isinstance(item, str) for item in value)
                wanted = 'a tuple of argument names, such as ("a",)'
            else:
                legal, wanted = type(value) is int and value > 0, "a positive integer"
            if not legal:
                raise ScheduleError(f"The schedule has {name}={value!r}.", f"Make it {wanted}.", location)
        given = {name: tuple(value) if isinstance(value, list) else value for name, value in choices.items()}
        words = {name: given.pop(name) for name in WORDS if name in given}
        return cls(given, **words)  # type: ignore[arg-type]

    @property
    def choices(self) -> dict[str, object]:
        """The keywords that spell this schedule."""
        return {**self.tiles, **{word: getattr(self, word) for word in WORDS if getattr(self, word) is not None}}

    def __hash__(self) -> int:
        return hash(frozenset(self.choices.items()))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.choices.items())


WORDS = tuple(word.name for word in fields(Schedule) if word.name != "tiles")
RESERVED = (*WORDS, "when")  # no tile may have one of these names
