"""What each chip offers, as data: one file a chip, in the terms of `model`, with its copy engines from `engines`."""

from tilewright.core.errors import Location, TargetError
from tilewright.targets import (
    gfx942,
    gfx950,
    gfx1200,
    gfx1201,
    gfx1250,
    sm_80,
    sm_86,
    sm_89,
    sm_90a,
    sm_100a,
    sm_103a,
    sm_120a,
)
from tilewright.targets.model import Target

__all__ = ["FLAGSHIPS", "TARGETS", "Target", "find_target"]

_NVIDIA = sm_80, sm_86, sm_89, sm_90a, sm_100a, sm_103a, sm_120a
_AMD = gfx942, gfx950, gfx1250, gfx1200, gfx1201
TARGETS: dict[str, Target] = {chip.TARGET.name: chip.TARGET for chip in (*_NVIDIA, *_AMD)}
FLAGSHIPS = "sm_90a", "sm_100a", "gfx942", "gfx950", "gfx1250"  # for which a command works if it is given no target


def find_target(arch: str, location: Location | None = None) -> Target:
    """The target of that name. Feature suffixes, as in `gfx950:sramecc+:xnack-`, are ignored."""
    if target := TARGETS.get(str(arch).split(":")[0]):
        return target
    raise TargetError(f"There is no target named {arch!r:.40}.", f"Use one of {', '.join(TARGETS)}.", location)
