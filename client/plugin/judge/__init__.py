"""Step 4: the run's outcome stands, unless sharing the host denied it something."""
