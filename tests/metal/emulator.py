"""Stands in for `mx.fast.metal_kernel`, by compiling a kernel's own source as C++.

It checks logic: indexing, bit layouts, and that lanes agree on the operations they share. Every
buffer ends at a page that cannot be touched, and outputs start as NaN. It cannot check that Apple's
compiler accepts the source, nor any timing.
"""

import ctypes
import mmap
import subprocess
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

from magnitude.api import cache_folder, digest, replacing

SHIM = Path(__file__).with_name("shim.h").read_text()
FLAGS = ["-std=c++20", "-O1", "-march=native", "-fcf-protection=none", "-w", "-shared", "-fPIC"]
TYPES = {
    "float32": "float",
    "float16": "half",
    "uint32": "uint32_t",
    "uint16": "uint16_t",
    "uint8": "uint8_t",
    "int32": "int32_t",
    "int16": "int16_t",
    "int8": "int8_t",
}


def guarded(values):
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    end = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@cache
def built(text):
    path = cache_folder("emulated-kernels") / f"metal-{digest(SHIM, FLAGS, text)}.so"
    if not path.exists():
        with replacing(path) as scratch:
            command = ["g++", *FLAGS, "-x", "c++", "-", "-o", scratch]
            done = subprocess.run(command, input=SHIM + text, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr[:3000])
    function = ctypes.CDLL(str(path)).launch
    function.restype = ctypes.c_bool
    return function


def emulated_kernel(name, input_names, output_names, source, header):
    def call(inputs, output_shapes, output_dtypes, grid, threadgroup):
        assert np.prod(threadgroup) <= 1024 and min(grid) > 0
        read = dict(zip(input_names, map(np.array, inputs), strict=True))
        read |= {
            f"{name}_shape": np.array(read[name].shape, np.int32)
            for name in input_names
            if f"{name}_shape" in source
        }
        written = {
            name: np.full(shape, 0xFFFFFFFF, np.uint32).view(str(dtype).split(".")[-1])
            for name, shape, dtype in zip(output_names, output_shapes, output_dtypes, strict=True)
        }
        buffers = {name: guarded(values) for name, values in (read | written).items()}
        arguments = "".join(
            f"auto {name} = ({'const' * (name in read)} {TYPES[array.dtype.name]}*)buffers[{i}];\n"
            for i, (name, array) in enumerate(buffers.items())
        )
        launch = built(
            f"{header}\nstatic void kernel_body(void** buffers, uint3 thread_position_in_grid, "
            f"uint3 threads_per_grid, uint thread_index_in_simdgroup) {{\n{arguments}{source}\n}}"
        )
        addresses = (ctypes.c_void_p * len(buffers))(*(b.ctypes.data for b in buffers.values()))
        assert launch(addresses, (ctypes.c_uint * 6)(*grid, *threadgroup)), "lanes diverged"
        return [mx.array(buffers[name]) for name in output_names]

    return call
