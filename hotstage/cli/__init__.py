"""The `hotstage` command."""
