"""The models that a server knows, loads and unloads."""
