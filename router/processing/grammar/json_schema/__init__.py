"""Compiles JSON schemas into the rules of a grammar.

llguidance has a compiler of its own, but it fixes the order of keys, bars most escapes in keys,
enums and patterns, and lets a number grow without end. A model that wants what the mask bars
writes something else, so each of those turns a right answer into a wrong one.

`nodes` reads a schema's keywords, `shapes` combines them into the forms that a value may take,
and `writer` turns those into rules. The other modules write the regexes for strings and numbers.
"""
