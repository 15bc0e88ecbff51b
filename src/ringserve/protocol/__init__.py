"""The stream protocol, shared by the server and the client. docs/streams.md describes it."""
