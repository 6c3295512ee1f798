"""Hosts for waiting VMs."""
