"""Tensors and the formats that store them."""
