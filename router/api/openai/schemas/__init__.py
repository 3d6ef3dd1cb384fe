"""What a caller may ask for. HTTP bodies, gRPC messages and batch lines all pass through here."""
