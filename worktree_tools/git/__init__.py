"""Git plumbing: the only package that builds git command lines. It holds no policy or state."""
