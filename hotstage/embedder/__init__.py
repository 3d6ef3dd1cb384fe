"""The embedding model, which runs in a deployment of its own."""
