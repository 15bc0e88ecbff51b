"""What `make test-gpu` runs."""
