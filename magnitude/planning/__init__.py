"""The parts of planning that do not depend on the device. Plugins see this as `api.planning`."""

from magnitude.planning.batch import BatchWriter
from magnitude.planning.division import MAX_SPANS, Division
from magnitude.planning.endings import Elementwise, Ending
from magnitude.planning.lowering import Lowering
from magnitude.planning.memory import Group, Ranges, groups_of, place_buffers
from magnitude.planning.programs import Programs
from magnitude.planning.rehearsal import choices_near
from magnitude.planning.resident import Candidate, Offer, Setting, Weights
from magnitude.planning.sizes import bucket, ceil_div, round_up
from magnitude.planning.stages import Input, Stage, chains_of, contiguous, parts_of
from magnitude.planning.steps import BATCH_BYTES, Steps
from magnitude.planning.weights import field_pieces, read_pieces, row_pieces

__all__ = [
    "BATCH_BYTES",
    "MAX_SPANS",
    "BatchWriter",
    "Candidate",
    "Division",
    "Elementwise",
    "Ending",
    "Group",
    "Input",
    "Lowering",
    "Offer",
    "Programs",
    "Ranges",
    "Setting",
    "Stage",
    "Steps",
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
