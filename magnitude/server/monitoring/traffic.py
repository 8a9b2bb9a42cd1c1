"""The requests being answered, and the last few that ended. It keeps figures, never text."""

import itertools
import re
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from attrs import define, evolve, frozen

from magnitude.errors import MagnitudeError
from magnitude.server.generation.outputs import Generation, Standing
from magnitude.server.http.errors import status_of
from magnitude.server.monitoring.access_log import Record

RECENT = 20
_SUMMED = ("prompt", "cached", "generated", "drafted", "accepted")
_PRODUCT = re.compile(r"[\w.-]{0,40}", re.ASCII)


@frozen(kw_only=True)
class Figures:
    id: int
    model: str
    client: str
    route: str
    phase: str
    """`waiting`, `reading` or `writing`, and then `done`, `cancelled` or `failed`."""
    seconds: float
    prompt: int
    cached: int
    computed: int
    """Of the prompt, cached tokens included."""
    generated: int
    drafted: int
    accepted: int
    state_bytes: int
    first_token_seconds: float | None
    decode_tok_s: float | None


@define(eq=False)
class Exchange:
    id: int
    client: str
    record: Record
    generation: Generation | None = None

    def figures(self) -> Figures:
        standing = self.generation.standing() if self.generation else Standing()
        record, tally = self.record, self.record.tally
        assert tally
        first, seconds = tally.first_token_time, tally.decode_seconds
        phase = "reading" if first is None else "writing"
        # Of a remote model's work, only the tokens can be seen.
        running = standing.running if self.generation else first is not None
        return Figures(
            id=self.id,
            model=tally.model[:200],  # Until it is found, this is whatever the client sent.
            client=self.client,
            route=record.route,
            phase=phase if running else "waiting",
            seconds=time.monotonic() - record.started,
            prompt=tally.prompt,
            cached=standing.cached if first is None else tally.cached,
            computed=standing.computed if first is None else tally.prompt,
            generated=tally.generated,
            drafted=tally.drafted,
            accepted=tally.accepted,
            state_bytes=standing.state_bytes,
            first_token_seconds=None if first is None else first - record.started,
            decode_tok_s=(tally.generated - 1) / seconds if seconds else None,
        )


class Traffic:
    """Lives on the event loop."""

    def __init__(self) -> None:
        self.recent: deque[Figures] = deque(maxlen=RECENT)
        """Newest first."""
        self._open: list[Exchange] = []
        self._ids = itertools.count(1)
        self._ended: Counter[str] = Counter()

    @contextmanager
    def following(self, record: Record, user_agent: str) -> Iterator[Exchange]:
        product = _PRODUCT.match(user_agent)
        exchange = Exchange(next(self._ids), product[0] if product else "", record)
        self._open.append(exchange)
        status = 500
        try:
            yield exchange
            status = record.outcome or 200
        except MagnitudeError as error:
            status = status_of(error)
            raise
        finally:
            self._open.remove(exchange)
            phase = {200: "done", 499: "cancelled"}.get(status, "failed")
            self.recent.appendleft(evolve(exchange.figures(), phase=phase, state_bytes=0))
            self._ended.update(_counts(self.recent[0]))

    def open(self) -> list[Figures]:
        return [exchange.figures() for exchange in self._open]

    def totals(self, open: list[Figures]) -> dict[str, int]:
        """Since the server started, over the requests that got as far as a token."""
        totals = sum(map(_counts, open), self._ended)
        return {name: totals[name] for name in ("requests", *_SUMMED)}


def _counts(figures: Figures) -> Counter[str]:
    if not figures.generated:
        return Counter()
    return Counter(requests=1, **{name: getattr(figures, name) for name in _SUMMED})
