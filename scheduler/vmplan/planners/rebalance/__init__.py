"""Optional migrations that even out or pack a cluster."""
