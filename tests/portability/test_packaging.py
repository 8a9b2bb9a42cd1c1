"""What users install is complete, and serves with nothing but its own dependencies."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.cli.commands import client_of
from tests.support.resources import ROOT, SMOL, hub_folder

PACKAGES = {"magnitude": "magnitude", "plugins": "magnitude_plugins"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout and finds nothing stale there."""
    folder = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__py*", ".*"))
    for name in (
        "pyproject.toml",
        "setup.py",
        "MANIFEST.in",
        "README.md",
        "LICENSE",
        "catalog.yaml",
    ):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, which checks that one too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(source, wheel):
    want = {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in PACKAGES.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert "magnitude_plugins/backends/cpu/kernels/isa/neon.h" in want
    want.add("magnitude/catalog/catalog.yaml")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == want
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize(
    ("system", "newest"),
    [
        ("Darwin Kernel Version 22.6.0: Wed Jul  5 22:21:56 PDT 2023", "0.16.0"),
        ("Darwin Kernel Version 23.6.0: Mon Jul 29 21:14:30 PDT 2024", "0.16.0"),
        ("Darwin Kernel Version 24.0.0: Tue Sep 24 23:39:07 PDT 2024", "0.17.1"),
        ("#45-Ubuntu SMP PREEMPT_DYNAMIC Fri Aug 30 12:02:04 UTC 2024", "0.17.1"),
        ("10.0.22631", "0.17.1"),
    ],
    ids=["macOS 13", "macOS 14", "macOS 15", "Linux", "Windows"],
)
def test_each_system_gets_a_compiler_that_is_built_for_it(system, newest):
    """By their Mach-O headers, ziglang 0.16.0 needs macOS 13, and 0.17.1 needs macOS 15."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    versions = ["0.16.0", "0.17.1"]
    for each in map(Requirement, project["dependencies"]):
        applies = not each.marker or each.marker.evaluate({"platform_version": system})
        if each.name == "ziglang" and applies:
            versions = [*each.specifier.filter(versions)]
    assert versions[-1] == newest


@pytest.mark.full
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_install_serves_without_a_compiler_or_torch(origin, wheel, tmp_path):
    if origin == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    run(sys.executable, "-m", "venv", programs.parent)
    pip = [programs / "python", "-m", "pip"]
    run(*pip, "install", wheel if origin == "wheel" else f"git+{ROOT.as_uri()}", cwd=tmp_path)
    assert {"torch", "transformers"}.isdisjoint(run(*pip, "list", cwd=tmp_path).split())

    variables = {k: v for k, v in os.environ.items() if not k.startswith(("MAGNITUDE_", "PYTHON"))}
    variables |= {"PATH": str(programs), "MAGNITUDE_HOME": str(tmp_path / "home")}
    with subprocess.Popen(
        [programs / "magnitude", "serve", hub_folder(), "--port", "0"],
        cwd=tmp_path,
        env=variables | {"MAGNITUDE_TUNE_SECONDS": "5"},
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as server:
        try:
            with client_of(server) as client:
                question = [{"role": "user", "content": "What is the capital of France?"}]
                reply = client.chat.completions.create(
                    model=SMOL, messages=question, temperature=0, max_tokens=50
                )
        finally:
            server.kill()
    assert "Paris" in reply.choices[0].message.content
