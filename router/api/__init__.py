"""The router's front ends, with one adapter for each protocol."""
