"""How a block's registers are dealt between its producer and its consumer warpgroups."""

_WGMMA_REGISTERS = 30  # that ptxas 13.0 asks for besides the sums of one wgmma, as read from its errors


def _starting_registers(warpgroups: int) -> int:
    """A thread's even share of 64K, in units of 8, in a block of these consumers and a producer."""
    return 512 // (warpgroups + 1) // 8 * 8


def register_split(warpgroups: int, lean_producer: bool) -> dict[str, int]:
    """Registers a thread, for `Cfg`, once the block has dealt anew those that it starts with."""
    if warpgroups == 1:
        return {"producer_registers": 0, "consumer_registers": 255}
    pool = _starting_registers(warpgroups) * (warpgroups + 1)
    consumer = (pool - (24 if lean_producer else 32)) // warpgroups // 8 * 8
    return {"producer_registers": pool - consumer * warpgroups, "consumer_registers": consumer}


def why_not_registers(need: int, widest: int, warpgroups: int, lean_producer: bool) -> str | None:
    """A consumer needs `need` in all, and its widest product has `widest` columns.

    ptxas holds each single instruction to the registers that the block starts with, however many a consumer gains.
    """
    if need > (have := register_split(warpgroups, lean_producer)["consumer_registers"]):
        return f"it needs at least {need} registers, and a consumer has {have}"
    if (need := widest // 2 + _WGMMA_REGISTERS) > (have := _starting_registers(warpgroups)):
        return f"a product of {widest} columns needs {need} registers, and {warpgroups} warpgroups start with {have}"
    return None
