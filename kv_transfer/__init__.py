"""Moves KV from the worker that has it, the producer, to one that needs it, the consumer."""
