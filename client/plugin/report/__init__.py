"""Step 5: what is said and written when the last test has ended."""
