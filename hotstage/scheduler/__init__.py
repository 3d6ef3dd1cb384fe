"""Continuous batching: decides which sequences a worker computes in each step."""
