"""What both schedulers use to meet targets: deadlines, fairness and the step-time model."""
