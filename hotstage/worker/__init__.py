"""One worker for both roles."""
