"""Inspecting and starting other processes."""
