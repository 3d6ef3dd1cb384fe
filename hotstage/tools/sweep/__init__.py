"""`hotstage sweep`: a server's throughput and latency under rising load."""
