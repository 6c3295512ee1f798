"""Read-only views of the state."""
