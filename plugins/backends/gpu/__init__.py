"""The runtime that GPU backends share. Each brings its own driver, lowering and kernels."""

from .batch import GpuPool
from .device import GpuDevice
from .epilogues import Elementwise, Epilogue
from .executor import BATCH_BYTES, GpuExecutor, GpuSampling, GpuStep, Outcomes, StepQueue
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
    slices_of,
)
from .library import KernelLibrary
from .lowering import SAMPLED, Buffer, Lowering
from .memory import Ranges
from .offloading.bus import ExpertBus, under_wddm
from .offloading.cache import ExpertCache
from .offloading.exchange import (
    HOST_BUSY,
    HOST_INDICES,
    HOST_OUTPUT,
    HOST_ROWS,
    SENT_INDICES,
    SENT_SOURCE,
    Exchange,
    Merge,
    Send,
    segments,
)
from .offloading.uploads import ExpertSizes
from .programs import GpuProgram, Programs
from .sampling import REPORT, column_blocks
from .split_kv import MAX_SPANS, SplitKV
from .weights import WITNESS_ROWS, GpuWeights, KernelBench, TrialStep, TunableKernel

__all__ = [
    "BATCH_BYTES",
    "HOST_BUSY",
    "HOST_INDICES",
    "HOST_OUTPUT",
    "HOST_ROWS",
    "MAX_SPANS",
    "REPORT",
    "SAMPLED",
    "SENT_INDICES",
    "SENT_SOURCE",
    "WITNESS_ROWS",
    "Buffer",
    "Elementwise",
    "Epilogue",
    "Exchange",
    "ExpertBus",
    "ExpertCache",
    "ExpertSizes",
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
    "Merge",
    "Outcomes",
    "Programs",
    "Ranges",
    "RowOp",
    "RowOperand",
    "Send",
    "Space",
    "SplitKV",
    "StepQueue",
    "TrialStep",
    "TunableKernel",
    "chains_of",
    "column_blocks",
    "contiguous",
    "default_choice",
    "input_of",
    "padded_view",
    "parts_of",
    "segments",
    "slices_of",
    "under_wddm",
]
