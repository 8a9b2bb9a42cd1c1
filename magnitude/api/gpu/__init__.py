"""The parts of planning that do not depend on the device. Plugins see this as `api.planning`."""

from magnitude.api.gpu.batch import GpuPool
from magnitude.api.gpu.epilogues import Elementwise, Ending
from magnitude.api.gpu.executor import BATCH_BYTES, GpuExecutor, GpuStep
from magnitude.api.gpu.lowering import Lowering
from magnitude.api.gpu.memory import Group, Ranges, groups_of, place_buffers
from magnitude.api.gpu.programs import Programs
from magnitude.api.gpu.resident import Candidate, Offer, Setting, Weights
from magnitude.api.gpu.sizes import bucket, ceil_div, round_up
from magnitude.api.gpu.split_kv import MAX_SPANS, Division
from magnitude.api.gpu.stages import Input, Stage, chains_of, contiguous, parts_of
from magnitude.api.gpu.tuning_inputs import choices_near
from magnitude.api.gpu.weights import field_pieces, read_pieces, row_pieces

__all__ = [
    "BATCH_BYTES",
    "MAX_SPANS",
    "Candidate",
    "Division",
    "Elementwise",
    "Ending",
    "GpuExecutor",
    "GpuPool",
    "GpuStep",
    "Group",
    "Input",
    "Lowering",
    "Offer",
    "Programs",
    "Ranges",
    "Setting",
    "Stage",
    "Weights",
    "bucket",
    "ceil_div",
    "chains_of",
    "choices_near",
    "contiguous",
    "field_pieces",
    "groups_of",
    "parts_of",
    "place_buffers",
    "read_pieces",
    "round_up",
    "row_pieces",
]
