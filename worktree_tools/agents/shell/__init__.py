"""Static analysis of the shell commands that agents run."""
