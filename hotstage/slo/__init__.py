"""What routers and workers use to meet targets: deadlines, fairness and the step-time model."""
