#!/usr/bin/env python3
"""Unpack an arm64 Python, with Magnitude's dependencies, for qemu-user to run. Needs Debian.

It needs no root and leaves the system's own packages and package lists alone.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from environment import ROOT, TOOLS, private_apt, run, say

FOLDER = TOOLS / "arm64"  # tests/portability/test_arm.py looks here
STAMP = FOLDER / "requirements.txt"
PLATFORMS = [f"manylinux{version}_aarch64" for version in ("_2_31", "_2_28", "_2_27", "2014")]


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    # The host's compiler builds the kernels, at full speed.
    wanted = [name for name in project["dependencies"] if not name.startswith("ziglang")]
    return [*wanted, "hypothesis", "pytest"]


def unpack_python(scratch: Path) -> str:
    """Returns its version."""
    apt = private_apt(scratch, {"APT::Architecture": "arm64", "APT::Architectures": "arm64"})
    # A third party's source may have no arm64 list. If Debian's is missing, the next step says so.
    subprocess.run([*apt, "update"], check=False)
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in scratch.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, FOLDER)
    if not (FOLDER / "lib").exists():  # from Debian 13, everything is under /usr
        (FOLDER / "lib").symlink_to("usr/lib")
    return (FOLDER / "usr/bin/python3").resolve().name.removeprefix("python")


def install_wheels(names: list[str], version: str) -> None:
    target = ["--target", str(FOLDER / "site"), "--python-version", version]
    target += ["--no-warn-conflicts", *(f"--platform={name}" for name in PLATFORMS)]
    run(sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", *target, *names)


if __name__ == "__main__":
    names = requirements()
    if not STAMP.exists() or STAMP.read_text().splitlines() != names:
        say(f"Unpacking an arm64 Python into {FOLDER} ...")
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir(parents=True)
        with TemporaryDirectory() as scratch:
            install_wheels(names, unpack_python(Path(scratch)))
        STAMP.write_text("\n".join(names))
