"""The layouts of installed directories, and the absolute paths in them."""
