"""The checks that an engine must pass at start-up, before its worker serves."""
