"""Writes the grammars that hold an answer to a JSON Schema or to a tool's format."""
