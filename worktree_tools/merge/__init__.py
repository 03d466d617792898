"""Checked merges: the checks, the merge queue, and the gate for plain git."""
