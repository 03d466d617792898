"""Checkpoints of HEAD, the index and the uncommitted files, and `wtt undo`."""
