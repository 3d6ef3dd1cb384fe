"""Admission, placement, and what the router knows of its workers. It does no I/O."""
