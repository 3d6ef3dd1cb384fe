"""What the router tells its operator: status, metrics, the request log and traces."""
