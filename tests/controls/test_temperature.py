import math
import shutil
import subprocess
from random import Random

import pytest

from magnitude.api import Backend, OptionError, UnsupportedError
from magnitude.engine.throttle import LEAST_SHARE
from magnitude.server.controls import temperature
from magnitude.server.controls.options import choose_controls
from magnitude.server.controls.temperature import Thermostat
from magnitude.server.controls.throttle_policies import ASK_SECONDS


class Chip:
    """A die that warms at once, on a heat sink that takes its time."""

    def __init__(self, die, sink, sink_seconds):
        self.die, self.sink, self.sink_seconds = die, sink, sink_seconds
        self.degrees = self.sink_degrees = 35.0
        self.noise = Random(0)

    def read(self):
        return [40, round(self.degrees + self.noise.gauss(0, 1))]

    def run(self, thermostat, seconds, load=1):
        history = []
        for _ in range(int(seconds / ASK_SECONDS)):
            power = load * (share := thermostat())
            gap = 35 + self.sink * power - self.sink_degrees
            self.sink_degrees += gap * (1 - math.exp(-ASK_SECONDS / self.sink_seconds))
            self.degrees = self.sink_degrees + self.die * power
            history.append((self.degrees, share))
        return zip(*history, strict=True)


@pytest.mark.parametrize("sizes", [(25, 40, 30), (5, 55, 10), (10, 70, 120), (40, 20, 60)], ids=str)
def test_it_settles_just_under_the_maximum_and_lets_go_when_it_cools(sizes):
    chip = Chip(*sizes)
    thermostat = Thermostat(75, chip.read)
    chip.run(thermostat, 600, load=0)
    degrees, _ = chip.run(thermostat, 300)
    assert max(degrees) < 75 + 8
    degrees, _ = chip.run(thermostat, 300)
    assert min(degrees) > 70 and max(degrees) < 75.5
    _, shares = chip.run(thermostat, 120, load=0.2)
    assert shares[-1] == 1


def test_heat_from_elsewhere_slows_it_but_never_stops_it():
    thermostat = Thermostat(60, lambda: [90])
    assert [thermostat() for _ in range(100)][-1] == LEAST_SHARE


@pytest.fixture
def hwmon(tmp_path, monkeypatch):
    def chip(name, *readings):
        folder = tmp_path / f"hwmon{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        (folder / "name").write_text(f"{name}\n")
        (folder / "temp1_crit").write_text("105000\n")
        for number, reading in enumerate(readings, 1):
            (folder / f"temp{number}_input").write_text(f"{reading}\n")
        return folder

    monkeypatch.setattr(temperature, "HWMON", tmp_path)
    return chip


def test_only_working_sensors_of_processors_and_gpus_count(hwmon):
    hwmon("k10temp", 61250, "")
    hwmon("nvme", 84000)
    gpu = hwmon("amdgpu", 48000, 511000, -273150)
    backends = [
        Backend(name="here", open=None, temperatures=lambda: [70.0]),
        Backend(name="absent", open=None, present=lambda: False, temperatures=lambda: [99.0]),
    ]
    found = temperature.Sensors(backends)
    assert sorted(found.read()) == [48, 61.25, 70]
    shutil.rmtree(gpu)
    assert sorted(found.read()) == [61.25, 70]


def test_the_option(hwmon, monkeypatch):
    monkeypatch.setattr("magnitude.interfaces.registry.Registry.backends", {})
    with pytest.raises(UnsupportedError, match="no temperature sensor"):
        choose_controls(1, 80, (), ())
    hwmon("coretemp", 95000)
    for wrong in (176, 0.8, math.nan):
        with pytest.raises(OptionError, match="Celsius"):
            choose_controls(1, wrong, (), ())
    assert choose_controls(1, 80, (), ()).policies["--max-temp"]() < 0.5


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_nvidia_gpus_read_as_their_own_tool_says():
    from magnitude_plugins.backends.cuda.temperature import temperatures

    query = ["nvidia-smi", "--query-gpu=temperature.gpu", "--format=csv,noheader"]
    expected = [float(line) for line in subprocess.check_output(query).split()]
    assert temperatures() == pytest.approx(expected, abs=5)
