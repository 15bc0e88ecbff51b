"""A stream's searchable text, and the passages of it that a question brings back into view."""
