"""Planners: functions from a view of the cluster to choices. Pure."""
