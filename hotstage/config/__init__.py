"""What a cluster is told: its policy file, and the settings that the launcher derives."""
