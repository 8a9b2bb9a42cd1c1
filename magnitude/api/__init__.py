"""The plugin API: all that a plugin may import from Magnitude. Built-in plugins use nothing else.

Version 0 is provisional: it may change in any release until it reaches 1.
"""

from magnitude.api.drafters.block import block_draft
from magnitude.api.drafters.chained import chained_draft
from magnitude.api.drafters.target import target_taps
from magnitude.checkpoint.base import Checkpoint, StoredTensor
from magnitude.checkpoint.config import Config
from magnitude.checkpoint.weights import Weights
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
from magnitude.interfaces.architecture import Architecture, CallSyntax
from magnitude.interfaces.backend import (
    Backend,
    Device,
    DeviceWeights,
    Footprint,
    Hardware,
    KVFormat,
    StreamingDevice,
)
from magnitude.interfaces.controls import InlineTool, LogitsProcessor, ThrottlePolicy
from magnitude.interfaces.drafter import (
    Draft,
    DraftSource,
    GraphDrafter,
    Guess,
    Guesser,
    TextDrafter,
)
from magnitude.interfaces.executor import (
    ChoosingPlan,
    DraftingPlan,
    Executor,
    PagePool,
    PageTable,
    PausingPlan,
    RowSampling,
    SegmentPlan,
    Span,
    StreamingPlan,
    check_spans,
)
from magnitude.interfaces.hooks import hookimpl
from magnitude.interfaces.quantizer import Quantizer
from magnitude.interfaces.tuner import Choice, Trial, Tunable, Tuned, Tuner
from magnitude.utils.log import notice, progress, size_text
from magnitude.utils.storage import cache_folder, digest, replacing
from magnitude.utils.system import available_memory, total_memory, usable_cores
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
    Recipe,
    Run,
)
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
    "DeviceWeights",
    "Draft",
    "DraftSource",
    "DraftingPlan",
    "Encoder",
    "Executor",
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
    "Quantizer",
    "Recipe",
    "Recurrent",
    "RecurrentState",
    "Retention",
    "Rotary",
    "RowSampling",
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
