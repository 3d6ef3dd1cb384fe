"""A conversation's way to a prompt and a grammar, and the answer's way back to its parts."""
