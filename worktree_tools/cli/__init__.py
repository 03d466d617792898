"""The click commands, and the text and JSON forms of their results."""
