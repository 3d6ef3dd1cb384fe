"""The prefill role: its Ray actor, and the export of KV to other workers."""
