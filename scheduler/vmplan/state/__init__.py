"""All that an executor or controller knows, its rows, and queries about it. Pure."""
