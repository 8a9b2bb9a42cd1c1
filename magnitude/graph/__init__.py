"""The model graph: ops, declared state, and the planning that backends share."""
