"""The stream socket, and the routes that list and erase streams."""
