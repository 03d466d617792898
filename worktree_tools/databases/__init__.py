"""Finding the databases that variables name, and creating and dropping copies of them."""
