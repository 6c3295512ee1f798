"""Actions, their states, merging, slots and dispatch. No I/O, and no knowledge of capacity."""
