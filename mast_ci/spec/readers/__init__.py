"""One reader module for each definition format.

Each provides `matches_format(path, text)`, a fast check that does not parse, and `read_systems(source,
loader)`.
"""
