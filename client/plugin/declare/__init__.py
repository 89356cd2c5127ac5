"""Step 1: what a test says that it needs, by markers, the hook, rules and the file of sizes."""
