"""The real controller on a virtual clock and a simulated fleet."""
