"""The HTTP server, which every adapter over HTTP shares."""
