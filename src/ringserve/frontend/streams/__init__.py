"""A stream's text side: its turns, pins and replies. The core holds its ring."""
