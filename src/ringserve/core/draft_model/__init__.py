"""Speculative decoding with a draft model: a small model guesses, and the target verifies."""
