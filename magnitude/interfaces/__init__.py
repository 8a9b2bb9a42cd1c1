"""The plugin contracts, their pluggy hooks, and the registry of what plugins provide."""
