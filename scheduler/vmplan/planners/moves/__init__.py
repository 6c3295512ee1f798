"""Migrations of VMs that may not stay where they are."""
