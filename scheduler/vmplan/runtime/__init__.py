"""The executor and the controller at work: the writer, driver calls, cycles and waits."""
