"""What "the same answer" means, and how a check fails."""

import numpy as np

from magnitude.weights.formats import Floats


class ConformanceError(AssertionError):
    """A plugin broke its contract. The message says where."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConformanceError(message)


def row_errors(got: Floats, expected: Floats, typical: bool = False) -> Floats:
    """|got - expected| / |expected| for each row; infinite for a row that is not finite.

    With `typical`, no row counts as smaller than the median one: a short row can cancel to nothing.
    """
    require(got.shape == expected.shape, f"got shape {got.shape}, expected {expected.shape}")
    exact = expected.astype(np.float64)
    sizes = np.maximum(np.linalg.norm(exact, axis=-1), 1e-30)
    if typical:
        sizes = np.maximum(sizes, np.median(sizes))
    errors: Floats = np.linalg.norm(got - exact, axis=-1) / sizes
    errors[np.isnan(errors)] = np.inf
    return errors
