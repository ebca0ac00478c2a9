"""What the simulator can find wrong with a program."""

from enum import StrEnum

from tilewright.core.errors import Error, Location


class Kind(StrEnum):
    RACE = "race"
    HANG = "hang"
    UNWRITTEN_MEMORY = "read of unwritten memory"
    UNWRITTEN_REGISTER = "read of an unwritten register"
    OVERRUN = "overrun"
    MISALIGNED = "misaligned access"
    TENSOR_MAP = "illegal tensor map"
    TENSOR_MEMORY = "misuse of tensor memory"
    EARLY_RELEASE = "early slot release"
    MISSING_FENCE = "missing fence"
    REGISTERS_IN_FLIGHT = "registers in flight"
    EXIT_IN_FLIGHT = "exit with copies in flight"
    OVERFLOW = "overflow"
    DIVERGENCE = "divergence"
    MALFORMED = "malformed program"


class Fault(Exception):
    """Raised where the place isn't known. Whoever runs the warp makes a `SimulationError` of it."""

    def __init__(self, kind: Kind, fact: str) -> None:
        super().__init__(kind, fact)
        self.kind, self.fact = kind, fact

    def at(self, location: Location | None, context: str) -> "SimulationError":
        error = SimulationError(
            f"{self.kind.capitalize()} in {context}: {self.fact}.",
            "The lowered program is at fault, unless the kernel's work items share memory that one of them writes. "
            "Try another schedule, and report this one.",
            location,
        )
        error.kind = self.kind
        return error


class SimulationError(Error):
    """The lowered program could go wrong on the chip."""

    kind: Kind
