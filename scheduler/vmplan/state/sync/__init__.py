"""`sync`: reconciles the recorded hosts and VMs with an inventory that a back end reports."""
