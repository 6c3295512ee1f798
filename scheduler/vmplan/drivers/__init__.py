"""The drivers that `vmplan run` can load."""
