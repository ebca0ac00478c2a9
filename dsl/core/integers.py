"""Rounding of plain integers."""


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def round_up(n: int, step: int) -> int:
    return (n + step - 1) // step * step


def power_of_two(n: int) -> int:
    """The least one that covers `n`."""
    return 1 << max(n - 1, 0).bit_length()
