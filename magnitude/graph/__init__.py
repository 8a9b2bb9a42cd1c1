"""The model graph: its ops, its declared state, and fusion."""
