"""Connects the router's state machine to callers, workers and other routers."""
