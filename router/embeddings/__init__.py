"""Embeddings, as far as the router takes them."""
