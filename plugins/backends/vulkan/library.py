"""The pipelines that a device has compiled."""

from ctypes import c_void_p

from ..gpu import KernelLibrary
from .compiler import spirv
from .driver import Gpu
from .source import Source


class Library(KernelLibrary[Source]):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def compile(self, source: Source) -> c_void_p:
        return self._gpu.pipeline(spirv(source.text), source.constants, source.subgroup)
