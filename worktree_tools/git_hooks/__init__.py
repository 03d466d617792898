"""Installing the git hooks, and handling their events from git and from pre-commit."""
