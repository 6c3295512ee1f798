"""Actions, their states, merging, slots and dispatch. Pure, and blind to capacity."""
