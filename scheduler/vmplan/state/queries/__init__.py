"""Questions about the state, which change nothing."""
