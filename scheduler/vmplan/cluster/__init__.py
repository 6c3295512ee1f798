"""Hosts, VMs, resources and claims. Pure."""
