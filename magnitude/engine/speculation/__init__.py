"""Speculative decoding: which drafter proposes, how much to verify, and what that costs."""
