"""OpenAI's request bodies, which come over HTTP or as the lines of a batch."""
