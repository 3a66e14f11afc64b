"""Lays out shared memory or a workspace, so that its size and offsets have one owner."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self.offsets: dict[str, int] = {}

    def take(self, name: str, size: int, alignment: int = 16) -> int:
        """Append a region, and return its offset in bytes."""
        offset = self.offsets[name] = round_up(self.size, alignment) if size else self.size
        self.size = offset + size
        return offset
