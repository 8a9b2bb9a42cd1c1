"""The runtime that GPU backends share. Each brings its own driver, lowering and kernels."""

from magnitude.api.gpu.batch import GpuPool
from magnitude.api.gpu.dummy_batches import choices_near
from magnitude.api.gpu.epilogues import Elementwise, Epilogue
from magnitude.api.gpu.executor import BATCH_BYTES, GpuExecutor, GpuStep
from magnitude.api.gpu.lowering import Lowering
from magnitude.api.gpu.memory import Ranges, place_buffers
from magnitude.api.gpu.programs import Programs
from magnitude.api.gpu.row_ops import RowInput, RowOp, chains_of, contiguous, parts_of
from magnitude.api.gpu.split_kv import MAX_SPANS, SplitKV
from magnitude.api.gpu.weights import GpuWeights, KernelTrial, TrialStep, TunableKernel

__all__ = [
    "BATCH_BYTES",
    "MAX_SPANS",
    "Elementwise",
    "Epilogue",
    "GpuExecutor",
    "GpuPool",
    "GpuStep",
    "GpuWeights",
    "KernelTrial",
    "Lowering",
    "Programs",
    "Ranges",
    "RowInput",
    "RowOp",
    "SplitKV",
    "TrialStep",
    "TunableKernel",
    "chains_of",
    "choices_near",
    "contiguous",
    "parts_of",
    "place_buffers",
]
