"""The server's side of the stream protocol, apart from HTTP: resume, flow control and expiry."""
