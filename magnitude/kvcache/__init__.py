"""The paged KV cache and recurrent state, and the prefix cache in memory and on disk."""
