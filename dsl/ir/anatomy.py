"""What was decided about a launch, as plain values, for `explain`. Nothing that is emitted depends on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.core.layouts import Layout, SharedLayout


class Region(NamedTuple):
    """Regions overlap where they are never in use together."""

    start: int
    size: int
    holds: str


@dataclass(frozen=True)
class LaunchReport:
    roles: tuple[str, ...] = ()
    pipeline: tuple[str, ...] = ()
    shared_memory: tuple[Region, ...] = ()  # in bytes
    tensor_memory: tuple[Region, ...] = ()  # in columns
    layouts: Mapping[str, Layout | SharedLayout] = field(default_factory=dict)  # whose axes are names
