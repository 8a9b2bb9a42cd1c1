"""The engine thread: continuous batching, sampling and speculative decoding."""
