"""Released import paths. The code is in `ringserve.frontend`."""
