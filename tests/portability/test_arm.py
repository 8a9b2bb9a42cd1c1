"""Runs the kernel tests in an arm64 Python under qemu-user, with the host's zig as the compiler."""

import os
import shlex
import shutil
import subprocess
from importlib.metadata import distribution
from xml.etree import ElementTree

import pytest

from tests.portability.zig import zig_cc
from tests.support.resources import ROOT, TOOLS

SYSTEM = TOOLS / "arm64"
SAMPLE = "neon and (Q8_0 or Q4_K or Q6_K or k8v4 or f16) and not extreme"


@pytest.fixture
def installation(tmp_path):
    """A folder that makes this checkout importable, with its entry points."""
    site, package = tmp_path / "site", distribution("magnitude-engine")
    metadata = site / f"magnitude_engine-{package.version}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {package.name}\nVersion: {package.version}\n")
    (metadata / "entry_points.txt").write_text(package.read_text("entry_points.txt"))
    (site / "magnitude_plugins").symlink_to(ROOT / "plugins")
    return site


def passed_under_emulation(installation, processor, *selection):
    if not shutil.which("qemu-aarch64") or not (SYSTEM / "requirements.txt").exists():
        pytest.skip("needs qemu-user and an arm64 Python: scripts/get_arm_python.py")
    report = installation.with_name("report.xml")
    python = ["qemu-aarch64", "-cpu", processor, "-L", SYSTEM, SYSTEM / "usr/bin/python3"]
    options = ["-q", "-p", "no:cacheprovider", f"--junit-xml={report}"]
    variables = {
        "MAGNITUDE_CC": shlex.join(zig_cc("aarch64-linux-gnu", processor.replace("-", "_"))),
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, installation, SYSTEM / "site"))),
        "PYTHONHOME": str(SYSTEM / "usr"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS_", "PYTEST_"))}
    inherited.pop("MAGNITUDE_CPU_ISA", None)
    done = subprocess.run(
        [*python, "-m", "pytest", *options, *selection],
        cwd=ROOT,
        env=inherited | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    cases = ElementTree.parse(report).iter("testcase")
    return {case.get("name"): case.find("skipped") is None for case in cases}


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(["-k", SAMPLE], id="sample"),
        pytest.param(["--full"], id="all", marks=pytest.mark.full),
    ],
)
def test_neon_kernels(installation, selection):
    ran = passed_under_emulation(installation, "neoverse-n1", "tests/backends", *selection)
    assert ran["test_format_on_each_instruction_set[neon-Q4_K]"]
    assert ran["test_each_format_on_each_instruction_set[neon-k8v4]"]


@pytest.mark.full
def test_an_arm_without_dot_products_gets_the_portable_kernels(installation):
    ran = passed_under_emulation(installation, "cortex-a72", "tests/backends", "-k", "Q4_K or k8v4")
    assert ran["test_format_on_each_instruction_set[portable-Q4_K]"]
    assert not ran["test_format_on_each_instruction_set[neon-Q4_K]"]
