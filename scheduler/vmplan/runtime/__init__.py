"""The running executor and controller: the writer, driver calls, cycles and waits."""
