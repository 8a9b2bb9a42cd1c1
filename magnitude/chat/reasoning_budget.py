"""How many tokens a reply may spend on reasoning."""

from attrs import frozen

UNLIMITED = -1
DEFAULT_BUDGET = 16_384
_MOST_KEPT = 8192
_OF_EFFORT = {
    "minimal": 512,
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 32_768,
    "max": UNLIMITED,
}


@frozen
class Budget:
    tokens: int
    stated: bool = False
    """Whether the request gave that very number."""

    def within(self, room: int) -> int:
        """Of a reply of at most `room` tokens, some are kept for the answer."""
        if self.stated:
            return room if self.tokens == UNLIMITED else min(self.tokens, room - room // 8)
        kept = min(room // 4, _MOST_KEPT)
        return room - kept if self.tokens == UNLIMITED else min(self.tokens, room - kept)


def budget_of(stated: int | None, effort: str | None, default: int) -> Budget:
    if stated is not None:
        return Budget(stated, stated=True)
    return Budget(_OF_EFFORT.get(effort or "", default))
