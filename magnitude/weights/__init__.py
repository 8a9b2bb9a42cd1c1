"""Weight formats as data, and lazy tensors. The formats themselves are in `plugins/quantizers`."""
