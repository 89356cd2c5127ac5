"""Step 2: the test waits for its lease, with the suite's timers stopped."""
