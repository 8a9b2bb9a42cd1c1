"""Speculative decoding: who guesses, how much of a guess to verify, and what that costs."""
