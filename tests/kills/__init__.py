"""Real controller processes that are killed at random moments. See docs/faults.md."""
