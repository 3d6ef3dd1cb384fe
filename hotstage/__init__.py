"""Hotstage: an LLM serving cluster on Ray, with prefill and decode in separate workers."""
