"""Where a model's weights and state go: one device, with or without all experts, or several."""
