"""HTTP plumbing: the socket, access control, bodies, error statuses and server-sent events."""
