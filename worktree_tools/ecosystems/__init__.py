"""Package managers: what they install, and how to verify, relocate and update it."""
