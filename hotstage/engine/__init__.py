"""Runs steps of a model."""
