"""The configuration schema, its three layers, and approval of the project's layer."""
