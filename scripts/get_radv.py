#!/usr/bin/env python3
"""Unpack Mesa 25's AMD driver, RADV, from Debian 12's backports. The tests compile kernels with it.

Debian 12's own RADV has no cooperative matrices. The system's packages are left alone.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from environment import TOOLS, private_apt, run, say

FOLDER = TOOLS / "radv"  # tests/vulkan/radv.py looks here
PACKAGES = "mesa-vulkan-drivers", "libdrm2", "libdrm-amdgpu1"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def mirror() -> str:
    """The one that the system uses."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)"]
    return subprocess.check_output([*command, "Release: bookworm"], text=True).split()[0]


def unpack(scratch: Path) -> None:
    sources = scratch / "sources.list"
    sources.write_text(f"deb [signed-by={KEYRING}] {mirror()} bookworm-backports main\n")
    apt = private_apt(scratch, {"Dir::Etc::SourceList": sources, "Dir::Etc::SourceParts": "-"})
    run(*apt, "update")
    run(*apt, "download", *PACKAGES, cwd=scratch)
    for package in scratch.glob("*.deb"):
        run("dpkg-deb", "--extract", package, scratch / "files")
    (scratch / "files").rename(FOLDER)


if __name__ == "__main__" and not FOLDER.exists():
    say(f"Unpacking Mesa's AMD driver into {FOLDER} ...")
    TOOLS.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=TOOLS) as scratch:
        unpack(Path(scratch))
