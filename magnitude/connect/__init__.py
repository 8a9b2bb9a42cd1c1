"""Points coding agents at a running server, for one run or until it is undone."""
