"""Fast copying, comparison and removal of large directory trees. Independent of git."""
