"""The runtime that GPU backends share. Each brings its own driver, lowering and kernels."""

from .batch import GpuPool
from .device import GpuDevice
from .epilogues import Elementwise, Epilogue
from .executor import BATCH_BYTES, GpuExecutor, GpuSampling, GpuStep, StepQueue
from .kernel_ops import (
    GridOp,
    RowOp,
    RowOperand,
    Space,
    chains_of,
    contiguous,
    default_choice,
    input_of,
    padded_view,
    parts_of,
)
from .library import KernelLibrary
from .lowering import SAMPLED, Buffer, Lowering
from .memory import Ranges
from .programs import GpuProgram, Programs
from .sampling import REPORT
from .split_kv import MAX_SPANS, SplitKV
from .weights import GpuWeights, KernelBench, TrialStep, TunableKernel

__all__ = [
    "BATCH_BYTES",
    "MAX_SPANS",
    "REPORT",
    "SAMPLED",
    "Buffer",
    "Elementwise",
    "Epilogue",
    "GpuDevice",
    "GpuExecutor",
    "GpuPool",
    "GpuProgram",
    "GpuSampling",
    "GpuStep",
    "GpuWeights",
    "GridOp",
    "KernelBench",
    "KernelLibrary",
    "Lowering",
    "Programs",
    "Ranges",
    "RowOp",
    "RowOperand",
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
