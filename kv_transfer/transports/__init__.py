"""The ways in which KV bytes travel between pools: mapped memory, NIXL and TCP."""
