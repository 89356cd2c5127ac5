"""Step 3: the test runs under its lease, and is measured."""
