"""Features for tasks that run side by side: conflict detection, sync and pull requests."""
