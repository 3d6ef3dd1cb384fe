"""Speculative decoding: proposes draft tokens for a step to verify."""
