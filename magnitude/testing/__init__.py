"""Conformance checks that any plugin's author can run. They need no test framework."""

from magnitude.testing.architectures import check_architecture
from magnitude.testing.backends import backend_cases, check_backend
from magnitude.testing.chat import check_chat
from magnitude.testing.comparison import ConformanceError
from magnitude.testing.controls import (
    check_inline_tool,
    check_logits_processor,
    check_throttle_policy,
)
from magnitude.testing.drafters import check_drafter
from magnitude.testing.quantizers import check_quantizer
from magnitude.testing.registration import check_plugin
from magnitude.testing.tuners import check_tuner

__all__ = [
    "ConformanceError",
    "backend_cases",
    "check_architecture",
    "check_backend",
    "check_chat",
    "check_drafter",
    "check_inline_tool",
    "check_logits_processor",
    "check_plugin",
    "check_quantizer",
    "check_throttle_policy",
    "check_tuner",
]
