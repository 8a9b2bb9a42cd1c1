"""Expert offloading on a GPU: it computes the experts that it caches, and each miss is computed by
the CPU meanwhile, or else uploaded."""
