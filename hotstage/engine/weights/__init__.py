"""Reads a checkpoint's weights, and hashes them to tell one model from another."""
