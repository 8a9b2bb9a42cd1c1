"""Estimates for `--devices torchrun`: each rank times its own device, and tells rank 0."""

from collections.abc import Callable
from typing import Any

from attrs import astuple

from magnitude.catalog.lookup import Catalog
from magnitude.errors import MagnitudeError
from magnitude.interfaces.backend import KVFormat
from magnitude.interfaces.executor import Capabilities
from magnitude.interfaces.registry import installed
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import DeviceBudget, DeviceSet, rank_budget, rank_devices
from magnitude.loader.placement.distributed.link import Message, RankLink, check_started, join
from magnitude.loader.placement.distributed.messages import read_budget, write_budget
from magnitude.loader.placement.speed.profile import DeviceProfile
from magnitude.loader.placement.speed.rates import Rates


def gather_ranks(options: EngineOptions) -> DeviceSet[DeviceProfile] | None:
    """Every rank's device on rank 0, and None on the others."""
    check_started()
    budgets = [rank_budget(installed(), options, DeviceProfile)]
    described = describe(budgets[0])  # A link does not wait as long as this takes, so it is first.
    rank, ranks = join()
    if rank:
        RankLink(0).send(described)
        return None
    for link in map(RankLink, range(1, ranks)):
        said, _ = link.receive()
        with link.reading():
            budgets.append(budget_from(said, link.rank))
    return rank_devices(budgets)


def describe(budget: DeviceBudget[DeviceProfile]) -> Message:
    """The message in which a rank gives all that estimates may ask of its device."""
    profile = budget.device
    profile.rates(measure=True)
    profile.bandwidth(measure=True)
    for entry in Catalog().entries.values():
        drafted = entry.drafter.shape if entry.drafter else None
        for shape in filter(None, (entry.shape, entry.head, drafted)):
            for kv in profile.kv_formats:
                profile.footprint(shape, 0, kv)
    return write_budget(budget) | {"facts": profile.facts}


def budget_from(said: Message, rank: int) -> DeviceBudget[DeviceProfile]:
    """Raises what `RankLink.reading` takes for a malformed message."""
    return read_budget(said, _RemoteProfile(said, rank), rank)


class _RemoteProfile(DeviceProfile):
    """Another rank's profile, which knows only what it was told."""

    def __init__(self, said: Message, rank: int) -> None:
        self.name, self.facts = str(said["name"]), dict(said["facts"])
        self._rank, self._cramped = rank, True
        self.kv_formats = [KVFormat(*fields) for fields in self.facts["kv_formats"]]
        self.capabilities = Capabilities(**self.facts["capabilities"])
        rates = astuple(Rates(**self.facts["rates"])) if "rates" in self.facts else ()
        if not all(x >= 0 for x in (*rates, *self.facts["workspace"], self.facts["bandwidth"])):
            raise ValueError("expected numbers from 0")

    def _fact(self, name: str, find: Callable[[], Any]) -> Any:
        if name not in self.facts:
            raise MagnitudeError(
                f"machine {self._rank} has another release or other catalogs than machine 0"
            )
        return self.facts[name]
