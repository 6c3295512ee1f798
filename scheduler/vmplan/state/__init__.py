"""The state of an executor or a controller, its commands, queries and rows. No I/O."""
