"""OpenNebula: its scheduler-driver protocol, and control over XML-RPC."""
