"""The router's state machine, which does no I/O."""
