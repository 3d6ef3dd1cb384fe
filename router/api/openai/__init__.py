"""The adapter for OpenAI's API: chat, completions, Responses and embeddings."""
