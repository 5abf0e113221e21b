"""A served graph, as a script sees it."""
