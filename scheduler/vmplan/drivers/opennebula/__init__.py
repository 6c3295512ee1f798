"""OpenNebula support: a scheduler plug-in for oned, and a controller that drives oned."""
