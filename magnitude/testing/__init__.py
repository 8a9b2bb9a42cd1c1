"""Conformance checks that any plugin's author can run. They need no test framework."""

from magnitude.testing.architectures import check_architecture
from magnitude.testing.backends import backend_cases, check_backend
from magnitude.testing.comparison import ConformanceError

__all__ = ["ConformanceError", "backend_cases", "check_architecture", "check_backend"]
