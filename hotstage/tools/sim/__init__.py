"""The production cores on a fake clock and fake links."""
