"""`python -m benchmarks costly`: what the costliest requests within the limits cost a router."""
