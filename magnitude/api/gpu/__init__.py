"""The runtime that GPU backends share. Each brings its own driver, lowering and kernels."""

from magnitude.api.gpu.batch import GpuPool
from magnitude.api.gpu.device import GpuDevice
from magnitude.api.gpu.epilogues import Elementwise, Epilogue
from magnitude.api.gpu.executor import BATCH_BYTES, GpuExecutor, GpuStep, StepQueue
from magnitude.api.gpu.kernel_ops import (
    GridOp,
    RowInput,
    RowOp,
    Space,
    chains_of,
    contiguous,
    default_choice,
    input_of,
    padded_view,
    parts_of,
)
from magnitude.api.gpu.library import KernelLibrary
from magnitude.api.gpu.lowering import SAMPLED, Buffer, Lowering
from magnitude.api.gpu.memory import Ranges
from magnitude.api.gpu.programs import GpuProgram, Programs
from magnitude.api.gpu.split_kv import MAX_SPANS, SplitKV
from magnitude.api.gpu.weights import GpuWeights, KernelBench, TrialStep, TunableKernel

__all__ = [
    "BATCH_BYTES",
    "MAX_SPANS",
    "SAMPLED",
    "Buffer",
    "Elementwise",
    "Epilogue",
    "GpuDevice",
    "GpuExecutor",
    "GpuPool",
    "GpuProgram",
    "GpuStep",
    "GpuWeights",
    "GridOp",
    "KernelBench",
    "KernelLibrary",
    "Lowering",
    "Programs",
    "Ranges",
    "RowInput",
    "RowOp",
    "Space",
    "SplitKV",
    "StepQueue",
    "TrialStep",
    "TunableKernel",
    "chains_of",
    "contiguous",
    "default_choice",
    "input_of",
    "padded_view",
    "parts_of",
]
