"""Runs that try to break a real cluster, and fail if they can."""
