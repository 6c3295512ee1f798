"""Hosts, VMs, resources and claims. No I/O."""
