"""One module for each command. `cli.app` lists them."""
