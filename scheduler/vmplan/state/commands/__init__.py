"""The changes of state that callers and operators can ask for."""
