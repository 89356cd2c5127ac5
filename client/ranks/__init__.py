"""One pytest or command for each rank. A host's ranks go through their tests in step, as one tenant."""
