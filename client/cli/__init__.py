"""The `leasectl` command. Nothing here is ever imported by a test process."""
