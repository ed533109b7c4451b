"""Ways in for other frameworks. Each module imports its framework, and none is needed otherwise."""
