"""The files that users write: plans, scenarios and tables."""
