"""uv, Poetry, pip and conda, and the environments that they install into."""
