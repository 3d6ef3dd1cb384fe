"""What a cluster is told: the settings that need a restart, and the policy, which is live."""
