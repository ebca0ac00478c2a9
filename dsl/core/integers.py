"""Rounding of plain integers. `index` has the same for expressions."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, step: int) -> int:
    return cdiv(n, step) * step


def power_of_two(n: int) -> int:
    """The least one that covers `n`."""
    return 1 << max(n - 1, 0).bit_length()
