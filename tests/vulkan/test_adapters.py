"""What is made of the answers of drivers that are not here, given in place of lavapipe's."""

import ctypes
from unittest import mock

import pytest

from magnitude import api
from magnitude_plugins.backends.vulkan import adapters, vk

AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE
GRAPHICS, COMPUTE, TRANSFER = 0x1, 0x2, 0x4


@pytest.fixture
def pretend(adapter, software, monkeypatch):
    """Gives an adapter that offers cooperative matrices."""
    monkeypatch.delenv(adapters.MATRICES_CHOICE, raising=False)
    real = vk.function

    def pretend(vendor, subgroups=(32, 32), mixed_signs=False, queues=()):
        def properties(handle, into):
            real("GetPhysicalDeviceProperties")(handle, into)
            into._obj.vendor = vendor

        def families(handle, count, into):
            count._obj.value = len(queues)
            for family, (flags, timestamp_bits) in zip(into or (), queues, strict=False):
                family.flags, family.timestamp_bits = flags, timestamp_bits

        own = {
            "GetPhysicalDeviceProperties": properties,
            "GetPhysicalDeviceQueueFamilyProperties": families,
        }
        monkeypatch.setattr(vk, "function", lambda name: own.get(name) or real(name))
        pretended = adapters.Adapter(ctypes.c_void_p(), adapter.handle)
        least, most = subgroups
        answers = {
            vk.Subgroups: vk.Subgroups(size=most),
            vk.SubgroupSizes: vk.SubgroupSizes(least=least, most=most, most_in_a_block=64),
            vk.DotProducts: vk.DotProducts(packed_mixed_signs=mixed_signs),
        }
        pretended._ask = lambda question: answers[type(question)]
        pretended._matrices = lambda: (16, 16, 16)
        return pretended

    return pretend


GPUS = {
    "RTX 20": (NVIDIA, (32, 32), False),
    "Vega": (AMD, (64, 64), False),
    "RDNA2": (AMD, (32, 64), False),
    "RDNA3": (AMD, (32, 64), True),
    "Arc A770": (INTEL, (8, 32), True),
    "Arc B580": (INTEL, (16, 32), True),
}


def test_cooperative_matrices_are_taken_only_where_they_are_faster(pretend):
    taken = {name for name, gpu in GPUS.items() if pretend(*gpu).chip.matrices}
    assert taken == {"RTX 20", "RDNA3", "Arc B580"}


def test_the_user_can_turn_cooperative_matrices_on_or_off(pretend, monkeypatch):
    monkeypatch.setenv(adapters.MATRICES_CHOICE, "1")
    assert pretend(*GPUS["Arc A770"]).chip.matrices
    monkeypatch.setenv(adapters.MATRICES_CHOICE, "0")
    radeon = pretend(*GPUS["RDNA3"])
    radeon._matrices = lambda: pytest.fail("some drivers crash when they are asked")
    assert radeon.chip.matrices is None
    monkeypatch.setenv(adapters.MATRICES_CHOICE, "off")
    with pytest.raises(api.OptionError, match="MATRICES must be 0 or 1, not 'off'"):
        _ = pretend(*GPUS["RDNA3"]).chip


def test_only_rdna_has_a_choice_of_subgroups(pretend):
    others = {name: pretend(*gpu).chip.other_subgroups for name, gpu in GPUS.items()}
    assert {name: sizes for name, sizes in others.items() if sizes} == {
        "RDNA2": (32,),
        "RDNA3": (32,),
    }


@pytest.mark.parametrize(
    ("vendor", "queues", "expected"),
    [
        (AMD, [(GRAPHICS | COMPUTE, 64), (TRANSFER, 64), (COMPUTE | TRANSFER, 64)], 2),
        (INTEL, [(GRAPHICS | COMPUTE, 36), (TRANSFER, 36)], 0),
        (INTEL, [(GRAPHICS | COMPUTE, 36), (COMPUTE, 0)], 0),
        (NVIDIA, [(GRAPHICS | COMPUTE, 64), (TRANSFER, 64), (COMPUTE | TRANSFER, 64)], 0),
    ],
)
def test_which_queue_is_taken(pretend, vendor, queues, expected):
    assert pretend(vendor, queues=queues).queue_family == expected


@pytest.mark.parametrize(
    ("sightings", "count"),
    [
        ([((0, 1, 0), b"a"), ((0, 1, 0), b"b")], 1),
        ([(None, b"a"), (None, b"a")], 1),
        ([((0, 1, 0), b"a"), (None, b"a")], 1),
        ([((0, 1, 0), b"a"), ((0, 2, 0), b"a")], 2),
        ([(None, b"a"), (None, b"b")], 2),
        ([(None, None), (None, None)], 2),
    ],
)
def test_a_gpu_that_two_drivers_list_is_one_card(monkeypatch, sightings, count):
    """Or a large model would be spread over the same memory twice."""
    hardware = api.Hardware(name="Card", kind="discrete", total_bytes=1, available_bytes=1)
    cards = (
        mock.Mock(pci=pci, uuid=uuid, kind="discrete", lacks=None, hardware=lambda: hardware)
        for pci, uuid in sightings
    )
    monkeypatch.setattr(vk, "function", lambda name: lambda *_: 0)
    monkeypatch.setattr(vk, "listed", lambda *_: range(len(sightings)))
    monkeypatch.setattr(adapters, "Adapter", lambda *_: next(cards))
    assert len(adapters.list_adapters.__wrapped__()) == count
