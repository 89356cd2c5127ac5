"""The unit file, which `leasectl install` fills in."""
