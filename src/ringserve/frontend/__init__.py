"""The front end: one input processor and one output processor for every API."""
