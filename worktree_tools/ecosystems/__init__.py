"""Package managers: where they install, the commands that run them, and how to relocate a copy."""
