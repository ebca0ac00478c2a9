"""The front end: binds a call's arguments, and traces a kernel's function to the tile IR."""

from tilewright.language.binding import Binding, bind, check
from tilewright.language.tracer import trace

__all__ = ["Binding", "bind", "check", "trace"]
