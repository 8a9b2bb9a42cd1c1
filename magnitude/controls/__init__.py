"""What the operator switches on for a running server. Every start imports `contracts`."""
