"""The built-in plugins. Each registers through the `magnitude` entry-point group."""
