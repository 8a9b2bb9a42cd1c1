"""Compares and scores logits, one row a token."""

import numpy as np


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def mean_divergence(want, got):
    """KL(want || got), in nats."""
    pieces = zip(np.array_split(want, 16), np.array_split(got, 16), strict=True)
    pairs = ((log_softmax(exact), log_softmax(ours)) for exact, ours in pieces)
    return sum((np.exp(p) * (p - q)).sum() for p, q in pairs) / len(want)


def surprises(logits, following):
    """The negative log probability of the token that followed each row."""
    return -log_softmax(logits)[np.arange(len(following)), following]
