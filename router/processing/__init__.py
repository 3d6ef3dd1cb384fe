"""Turns a request into tokens and a grammar, and output tokens back into text and tool calls."""
