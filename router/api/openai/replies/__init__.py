"""OpenAI's reply formats, whole and streamed."""
