"""What `hotstage serve` checks and decides before it starts Ray."""
