"""The command line and its rich views."""
