"""`hotstage plan`: the fewest GPUs for a trace, by simulating the production schedulers."""
