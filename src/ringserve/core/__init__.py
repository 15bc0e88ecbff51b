"""The engine core: token ids in, token ids out. It runs on a thread or in its own process."""
