"""Applications, gangs, queues and quotas. Pure."""
