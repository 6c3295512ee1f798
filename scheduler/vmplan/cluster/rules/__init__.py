"""Where a VM may run: one object for each rule, and what the rules are made of."""
