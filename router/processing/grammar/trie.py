"""A regex for a set of words, in the shape of a trie. A long list of choices is slow to match."""

import itertools
import os
from collections.abc import Callable, Iterable


def any_of(words: Iterable[str], spell: Callable[[str], str]) -> str:
    """A regex for one or more words. `spell` gives the regex for one character."""
    ordered = sorted(set(words))
    prefix = os.path.commonprefix(ordered)  # noqa: RUF071  # These are not paths.
    head = "".join(map(spell, prefix))
    if len(ordered) == 1:
        return head
    tails = [word[len(prefix) :] for word in ordered]
    groups = itertools.groupby(filter(None, tails), key=lambda tail: tail[0])
    branches = "|".join(any_of(group, spell) for _, group in groups)
    return f"{head}(?:{branches})" + ("?" if "" in tails else "")
