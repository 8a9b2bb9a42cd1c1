"""From a checkpoint to a running model: build the graph, place it, load, tune and compile."""
