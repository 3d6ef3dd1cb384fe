"""One worker as several processes, each with a shard of the model."""
