"""`magnitude models` over several ranks."""

import json

import pytest
from attrs import evolve

from magnitude.errors import MagnitudeError
from magnitude.estimates.models import assess, profile_devices
from magnitude.estimates.ranks import budget_from, describe
from magnitude.loader.options import EngineOptions
from magnitude.loader.placement.devices import rank_devices

TORCHRUN = EngineOptions(devices="torchrun", draft="none")
LARGE = "qwen3.6-27b:q4"


@pytest.fixture
def own(computer):
    computer.with_cpu(16)
    return evolve(profile_devices(EngineOptions()).budgets[0], label="machine 0")


def sent(budget):
    return json.loads(json.dumps(describe(budget)))


def estimate(options, ranks=None):
    return next(each for each in assess(options, ranks=ranks).models if each.model == LARGE)


def test_two_machines_hold_what_one_cannot(own):
    assert not estimate(EngineOptions(draft="none")).fits
    found = estimate(TORCHRUN, rank_devices([own, budget_from(sent(own), 1)]))
    assert found.fits and found.decode_tok_s
    assert [label for label, _ in found.layers] == ["machine 1", "machine 0"]
    assert sum(count for _, count in found.layers) == 64


def test_a_machine_with_another_catalog_is_named(own):
    said = sent(own)
    said["facts"] = {name: fact for name, fact in said["facts"].items() if " " not in name}
    with pytest.raises(MagnitudeError, match="machine 1 has another release or other catalogs"):
        estimate(TORCHRUN, rank_devices([own, budget_from(said, 1)]))


@pytest.mark.parametrize("fact", ["workspace", "bandwidth", "rates", "kv_formats", "capabilities"])
def test_a_malformed_description_is_refused(own, fact):
    said = sent(own)
    said["facts"][fact] = "text"
    with pytest.raises((TypeError, ValueError)):
        budget_from(said, 1)
