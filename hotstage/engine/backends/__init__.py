"""The back ends that compute a model's layers: `reference`, `cpu` and `cuda`."""
