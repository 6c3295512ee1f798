"""Planners: a `Snapshot` goes in, and proposals come out. Pure."""
