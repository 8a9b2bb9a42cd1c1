"""Mesa's AMD driver, RADV, can pretend to have any Radeon. It then compiles kernels, but runs none.

It is loaded in a process of its own, since it needs newer libraries than lavapipe has loaded.
"""

import multiprocessing
import os
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cache
from tempfile import TemporaryFile
from unittest import mock

import pytest

from magnitude_plugins.backends.vulkan import adapters, vk
from magnitude_plugins.backends.vulkan.driver import Gpu
from magnitude_plugins.backends.vulkan.library import Library
from tests.support.resources import TOOLS, missing_tool

FOLDER = TOOLS / "radv/usr"


@contextmanager
def radeon(family):
    """Gives a function that calls one of those below, in a process whose only GPU is `family`."""
    if not FOLDER.exists():
        if sys.platform != "linux" or "bookworm" not in platform.freedesktop_os_release().values():
            pytest.skip("needs Debian 12, for its backport of Mesa's AMD driver")
        missing_tool("Mesa 25's AMD driver: scripts/get_radv.py")
    variables = {
        "LD_LIBRARY_PATH": str(next(FOLDER.glob("lib/*-linux-gnu"))),
        "VK_ICD_FILENAMES": str(FOLDER / "share/vulkan/icd.d/radeon_icd.json"),
        "RADV_FORCE_FAMILY": family,
        "RADV_DEBUG": "shaderstats,nocache",
        adapters.MATRICES_CHOICE: "",
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, variables):
            process.submit(chip).result()
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def chip():
    return adapters.list_adapters()[0].chip


@cache
def _library():
    """The pretended GPU has no semaphores."""
    create = vk.create

    def without_semaphores(name, *arguments):
        return c_void_p() if name == "CreateSemaphore" else create(name, *arguments)

    with mock.patch.object(vk, "create", without_semaphores):
        return Library(Gpu(adapters.list_adapters()[0], chip()))


@cache
def statistics(source):
    """What the driver prints of a kernel, such as its `VGPRs`, `Spilled VGPRs` and `LDS size`."""
    library = _library()
    with TemporaryFile() as printed:
        errors = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            library.compile(source)
        finally:
            os.dup2(errors, 2)
            os.close(errors)
        printed.seek(0)
        lines = re.findall(r"^([\w -]+): (\d+)", printed.read().decode(), re.MULTILINE)
    return {name: int(value) for name, value in lines}
