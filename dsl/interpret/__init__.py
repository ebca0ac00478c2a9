"""The interpreter, which defines the language: runs a traced program on CPU tensors."""

from tilewright.interpret.interpreter import interpret

__all__ = ["interpret"]
