"""The scheduler plug-in: the `place` and `optimize` commands that oned runs."""
