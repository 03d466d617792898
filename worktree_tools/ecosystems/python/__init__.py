"""pip, uv, Poetry and their virtual environments."""
