"""The real controller under faults that one seed draws. See docs/faults.md."""
