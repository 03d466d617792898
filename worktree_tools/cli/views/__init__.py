"""The text and JSON forms of results that several commands print."""
