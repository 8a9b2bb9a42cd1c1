"""The seats of `--devices torchrun`: each machine times its own device, and tells machine 0."""

from collections.abc import Callable
from typing import Any, NoReturn

from attrs import astuple

from magnitude.catalog.lookup import Catalog
from magnitude.errors import MagnitudeError
from magnitude.estimates.profile import Profile
from magnitude.estimates.rates import Rates
from magnitude.estimates.seats import Seat
from magnitude.interfaces.backend import Backend, KVFormat
from magnitude.interfaces.registry import installed
from magnitude.loader import selection
from magnitude.loader.memory_budget import memory_limit
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.distributed.link import Link, Message, check_started, join
from magnitude.loader.placement.distributed.messages import counts
from magnitude.loader.placement.members import own_share


def gather_seats(options: EngineOptions) -> list[Seat] | None:
    """In the order of their layers. None on every machine but the first."""
    check_started()

    def attempt(backend: Backend) -> Seat:
        index, sharers = own_share(backend)
        profile = Profile(backend, options.threads, index)
        limit = memory_limit(options, profile.available_memory() // sharers)
        return Seat("machine 0", profile, limit)

    _, own = selection.first_backend(installed(), options, attempt)
    described = describe(own)  # Before joining, since a link does not wait as long as this takes.
    rank, ranks = join()
    if rank:
        Link(0).send(described)
        return None
    others = []
    for link in map(Link, range(1, ranks)):
        said, _ = link.receive()
        with link.reading():
            others.append(seat_from(said, f"machine {link.rank}"))
    return [*reversed(others), own]


def describe(seat: Seat) -> Message:
    profile = seat.profile
    profile.rates(measure=True)
    profile.bandwidth(measure=True)
    for entry in Catalog().entries.values():
        drafted = entry.drafter.shape if entry.drafter else None
        for shape in filter(None, (entry.shape, entry.head, drafted)):
            for kv in profile.kv_formats:
                profile.footprint(shape, 0, kv)
    names = {"name": profile.name, "backend": profile.backend.name}
    return names | {"on_host": profile.on_host, "limit": seat.limit, "facts": profile.facts}


def seat_from(said: Message, label: str) -> Seat:
    """Raises what `Link.reading` takes for a malformed message."""
    (limit,) = counts([said["limit"]])
    return Seat(label, _Described(said, label), limit)


class _Described(Profile):
    """Knows only what it was told."""

    def __init__(self, said: Message, label: str) -> None:
        self._label, self._cramped, self.facts = label, True, dict(said["facts"])
        self.name, self.on_host = str(said["name"]), bool(said["on_host"])
        self.backend = Backend(name=str(said["backend"]), open=self._refuse)
        self.kv_formats = [KVFormat(*fields) for fields in self.facts["kv_formats"]]
        rates = astuple(Rates(**self.facts["rates"])) if "rates" in self.facts else ()
        if not all(x >= 0 for x in (*rates, *self.facts["workspace"], self.facts["bandwidth"])):
            raise ValueError("expected numbers from 0")

    def _fact(self, name: str, find: Callable[[], Any]) -> Any:
        return self.facts[name] if name in self.facts else self._refuse(None)

    def _refuse(self, threads: int | None) -> NoReturn:
        raise MagnitudeError(f"{self._label} has another release or other catalogs than machine 0")
