"""The real controller under faults that one seed draws, watched from the fleet's side."""
