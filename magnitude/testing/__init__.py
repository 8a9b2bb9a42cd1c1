"""Conformance checks that any plugin's author can run. They need no test framework."""

from magnitude.testing.architectures import check_architecture
from magnitude.testing.comparison import ConformanceError

__all__ = ["ConformanceError", "check_architecture"]
