"""What this computer has, and how each model of the catalog would run on it."""
