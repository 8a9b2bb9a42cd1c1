"""Constrained decoding: a reply's grammar, enforced by llguidance."""
