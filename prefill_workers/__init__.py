"""The prefill role: how a step takes prompts."""
