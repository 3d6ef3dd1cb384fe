"""English text that every Python has: the topics of its own reference manual."""

from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    """The manual's paragraphs of running text, without its code and tables."""
    parts = (part for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    prose = (" ".join(part.split()) for part in parts if part[:1].isalpha() and len(part) > 300)
    return list(dict.fromkeys(prose))
