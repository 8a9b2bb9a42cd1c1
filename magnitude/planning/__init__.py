"""The parts of planning that do not depend on the device. Plugins see this as `api.planning`."""

from magnitude.planning.batch import MAX_GROUPS, MAX_WORK_LISTS, BatchWriter
from magnitude.planning.division import MAX_SPANS, Division
from magnitude.planning.memory import Group, Ranges, groups_of, place_buffers
from magnitude.planning.programs import Programs
from magnitude.planning.rehearsal import Rehearsal, Workload, choices_near
from magnitude.planning.sizes import bucket, ceil_div, round_up
from magnitude.planning.stages import Input, Stage, chains_of, contiguous, parts_of
from magnitude.planning.weights import field_pieces, read_pieces, row_pieces

__all__ = [
    "MAX_GROUPS",
    "MAX_SPANS",
    "MAX_WORK_LISTS",
    "BatchWriter",
    "Division",
    "Group",
    "Input",
    "Programs",
    "Ranges",
    "Rehearsal",
    "Stage",
    "Workload",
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
