"""Small graphs that together use every op, weight format, cache format and kind of state."""

from collections.abc import Iterable

from magnitude.testing.cases import caches, matmuls, primitives, recurrences
from magnitude.testing.cases.case import Case
from magnitude.weights.formats import Format


def all_cases(formats: Iterable[Format], kv_formats: Iterable[str]) -> dict[str, Case]:
    cases = [*primitives.CASES, *recurrences.CASES, *matmuls.CASES, *caches.CASES]
    cases += [case for format in formats for case in matmuls.format_cases(format)]
    cases += [case for kv in kv_formats for case in caches.format_cases(kv)]
    return {case.name: case for case in cases}
