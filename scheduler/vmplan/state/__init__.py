"""All that an executor or controller knows, its rows, and views of it. Pure."""
