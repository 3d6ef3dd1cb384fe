"""`make gpu-check`: checks and benchmarks that need a GPU, and nothing else."""
