"""Under xdist: how many workers there are, and how each gets its next test."""
