"""Magnitude runs open-weight language models on kernels tuned for this computer."""
