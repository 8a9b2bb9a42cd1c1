"""Pretend computers: any hardware, with the cpu backend's real footprints and given speeds."""

from attrs import asdict

from magnitude.api import Backend, Hardware, UnsupportedError
from magnitude.interfaces.registry import installed
from magnitude.loader.placement import devices
from magnitude.loader.placement.speed import profile
from magnitude.loader.placement.speed.rates import Rates
from magnitude_plugins.backends.cpu.device import CpuDevice

GB = 10**9
FETCH_SECONDS = 1 / (20 * GB)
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


def faster(times):
    seconds = {name: value / times for name, value in asdict(RATES).items()}
    return Rates(**seconds | {"bandwidth": RATES.bandwidth * times})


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
        return 1e12 if self._seen.kind == "discrete" else float(self._seen.total_bytes)


class Computer:
    def __init__(self, monkeypatch):
        self.backends, self.opened, self.measured, self.rates = [], [], [], RATES
        self.rates_of = {}
        monkeypatch.setitem(installed()._provided, "backends", self.backends)
        monkeypatch.setattr(profile, "measure_rates", self._measure)
        monkeypatch.setattr(profile, "measure_fetching", lambda *_: FETCH_SECONDS)
        monkeypatch.setattr(devices, "available_memory", self._host_bytes)

    def add(self, name, priority, *seen, refusal=None):
        def open_one(threads, index=0):
            if refusal:
                raise UnsupportedError(refusal)
            self.opened.append(name)
            return PretendDevice(seen[index])

        backend = Backend(
            name=name,
            open=open_one,
            open_numbered=open_one,
            priority=priority,
            hardware=lambda: seen,
        )
        self.backends.append(backend)
        return self

    def with_cpu(self, gigabytes, available=None):
        return self.add("cpu", 0, hardware("Processor", "cpu", gigabytes, available))

    def faster(self, times):
        self.rates = faster(times)
        return self

    def _measure(self, device, kv, memory):
        self.measured.append(device.name)
        return self.rates_of.get(device.name, self.rates)

    def _host_bytes(self):
        seen = (each for backend in self.backends for each in backend.hardware())
        return next((each.available_bytes for each in seen if each.kind == "cpu"), 0)
