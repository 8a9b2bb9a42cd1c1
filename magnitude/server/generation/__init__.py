"""A request's output on its way from the engine to a protocol, in terms that belong to none."""
