"""The plugin API: all that a plugin may import from Magnitude. Built-in plugins use nothing else.

Version 0 is provisional: it may change in any release until it reaches 1.
"""

from magnitude import planning
from magnitude.architecture import Architecture, CallSyntax
from magnitude.backend import (
    Backend,
    Device,
    Footprint,
    Hardware,
    KVFormat,
    Resident,
    StreamingDevice,
)
from magnitude.checkpoint.base import Checkpoint, StoredTensor
from magnitude.config import Config
from magnitude.controls.contracts import InlineTool, LogitsProcessor, ThrottlePolicy
from magnitude.drafter import Draft, DraftSource, GraphDrafter, Guess, Guesser, TextDrafter
from magnitude.errors import (
    CheckpointError,
    InsufficientMemoryError,
    MagnitudeError,
    OptionError,
    UnsupportedError,
)
from magnitude.graph import fusion, ops
from magnitude.graph.blocks import expert_mlp, gated_mlp, layer_norm, softmax, weighted_sum
from magnitude.graph.buffers import share_buffers
from magnitude.graph.builder import (
    attention,
    cache_read,
    cache_write,
    convolution,
    embed,
    gated_delta,
    linear,
    rms_norm,
    rope,
    stacked_linear,
    top_entries,
)
from magnitude.graph.draft_chain import chained_draft
from magnitude.graph.draft_heads import block_draft
from magnitude.graph.draft_target import target_taps
from magnitude.graph.experts import Experts
from magnitude.graph.graph import Graph, Taps
from magnitude.graph.primitives import (
    Carry,
    apply,
    concat,
    gather,
    less,
    maximum,
    minimum,
    position,
    previous,
    scan,
    scatter,
    top_k,
)
from magnitude.graph.rotary import Rotary, gguf_rotary, scaled_rotary
from magnitude.graph.state import (
    PAGE_ENTRIES,
    KVCache,
    Paged,
    Recurrent,
    RecurrentState,
    Retention,
    State,
    Window,
)
from magnitude.graph.value import Value, as_value
from magnitude.hooks import hookimpl
from magnitude.host import available_memory, total_memory, usable_cores
from magnitude.plan import (
    ChoosingPlan,
    DraftingPlan,
    Draw,
    PagePool,
    PageTable,
    PausingPlan,
    Plan,
    SegmentPlan,
    Span,
    StreamingPlan,
    check_spans,
)
from magnitude.report import notice, progress, size_text
from magnitude.storage import cache_folder, digest, replacing
from magnitude.tuning.contract import Choice, Trial, Tunable, Tuned, Tuner
from magnitude.weights.formats import (
    FLOAT_BYTES,
    BlockFormat,
    Bytes,
    Conversion,
    Encoder,
    Factor,
    Field,
    FloatFormat,
    FloatKind,
    Floats,
    Format,
    Quantizer,
    Recipe,
    Run,
)
from magnitude.weights.source import Weights
from magnitude.weights.tensor import Tensor

API_VERSION = 0

__all__ = [
    "API_VERSION",
    "FLOAT_BYTES",
    "PAGE_ENTRIES",
    "Architecture",
    "Backend",
    "BlockFormat",
    "Bytes",
    "CallSyntax",
    "Carry",
    "Checkpoint",
    "CheckpointError",
    "Choice",
    "ChoosingPlan",
    "Config",
    "Conversion",
    "Device",
    "Draft",
    "DraftSource",
    "DraftingPlan",
    "Draw",
    "Encoder",
    "Experts",
    "Factor",
    "Field",
    "FloatFormat",
    "FloatKind",
    "Floats",
    "Footprint",
    "Format",
    "Graph",
    "GraphDrafter",
    "Guess",
    "Guesser",
    "Hardware",
    "InlineTool",
    "InsufficientMemoryError",
    "KVCache",
    "KVFormat",
    "LogitsProcessor",
    "MagnitudeError",
    "OptionError",
    "PagePool",
    "PageTable",
    "Paged",
    "PausingPlan",
    "Plan",
    "Quantizer",
    "Recipe",
    "Recurrent",
    "RecurrentState",
    "Resident",
    "Retention",
    "Rotary",
    "Run",
    "SegmentPlan",
    "Span",
    "State",
    "StoredTensor",
    "StreamingDevice",
    "StreamingPlan",
    "Taps",
    "Tensor",
    "TextDrafter",
    "ThrottlePolicy",
    "Trial",
    "Tunable",
    "Tuned",
    "Tuner",
    "UnsupportedError",
    "Value",
    "Weights",
    "Window",
    "apply",
    "as_value",
    "attention",
    "available_memory",
    "block_draft",
    "cache_folder",
    "cache_read",
    "cache_write",
    "chained_draft",
    "check_spans",
    "concat",
    "convolution",
    "digest",
    "embed",
    "expert_mlp",
    "fusion",
    "gated_delta",
    "gated_mlp",
    "gather",
    "gguf_rotary",
    "hookimpl",
    "layer_norm",
    "less",
    "linear",
    "maximum",
    "minimum",
    "notice",
    "ops",
    "planning",
    "position",
    "previous",
    "progress",
    "replacing",
    "rms_norm",
    "rope",
    "scaled_rotary",
    "scan",
    "scatter",
    "share_buffers",
    "size_text",
    "softmax",
    "stacked_linear",
    "target_taps",
    "top_entries",
    "top_k",
    "total_memory",
    "usable_cores",
    "weighted_sum",
]
