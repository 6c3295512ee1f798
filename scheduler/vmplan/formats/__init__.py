"""Readers of the files that users write: inventories, plans, scenarios and settings."""
