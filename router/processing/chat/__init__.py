"""Turns a conversation into a prompt, with the model's chat template and tool-call format."""
