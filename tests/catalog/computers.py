"""Pretend computers: any hardware, with the cpu backend's real footprints and given speeds."""

from attrs import asdict

from magnitude.api import Backend, Hardware, UnsupportedError
from magnitude.assessment import profile
from magnitude.assessment.rates import Rates
from magnitude.registry import installed
from magnitude_plugins.backends.cpu.device import CpuDevice

GB = 10**9
RATES = Rates(
    bandwidth=100e9,
    parameter=1e-12,
    further_multiply=1e-12,
    kernel=3e-6,
    attention_multiply=1e-12,
    prefill_multiply=1e-12,
    prefill_kernel=1e-8,
    prefill_attention_multiply=2e-12,
)


def hardware(name, kind, gigabytes, available=None, **address):
    free = gigabytes if available is None else available
    return Hardware(
        name=name, kind=kind, total_bytes=gigabytes * GB, available_bytes=free * GB, **address
    )


class PretendDevice(CpuDevice):
    def __init__(self, seen):
        self.name, self.threads, self._seen = seen.name, 1, seen

    def available_memory(self):
        return self._seen.available_bytes

    def measure_bandwidth(self):
        return float(self._seen.total_bytes)


class Computer:
    def __init__(self, monkeypatch):
        self.backends, self.opened, self.measured, self.rates = [], [], [], RATES
        monkeypatch.setitem(installed()._provided, "backends", self.backends)
        monkeypatch.setattr(profile, "measure_rates", self._measure)

    def add(self, name, priority, *devices, refusal=None):
        def open_first(threads):
            if refusal:
                raise UnsupportedError(refusal)
            self.opened.append(name)
            return PretendDevice(devices[0])

        backend = Backend(name=name, open=open_first, priority=priority, hardware=lambda: devices)
        self.backends.append(backend)
        return self

    def with_cpu(self, gigabytes, available=None):
        return self.add("cpu", 0, hardware("Processor", "cpu", gigabytes, available))

    def faster(self, times):
        seconds = {name: value / times for name, value in asdict(RATES).items()}
        self.rates = Rates(**seconds | {"bandwidth": RATES.bandwidth * times})
        return self

    def _measure(self, device, kv, memory):
        self.measured.append(device.name)
        return self.rates
