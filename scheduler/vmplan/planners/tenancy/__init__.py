"""What applications add to placement: fair order, limits, gangs and preemption."""
