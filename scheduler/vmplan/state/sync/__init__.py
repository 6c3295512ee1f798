"""Taking in a back end's inventory."""
