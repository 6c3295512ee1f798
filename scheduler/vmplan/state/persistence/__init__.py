"""The state as rows of tables, and back."""
