"""The decode role: its Ray actor, the import of KV, and each traffic class's batch policy."""
