"""Traffic: what is sent and when, how it is sent, and what its callers saw."""
