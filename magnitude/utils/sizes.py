"""Rounding of sizes."""


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def bucket(count: int) -> int:
    """The next power of two, or 0. Steps of about one size can then share a recording."""
    return count and 1 << (count - 1).bit_length()
