"""The steps of `action.yml`.

`bootstrap` runs on the runner's own Python. The other modules run on Python 3.15 before any dependency is
installed, so everything that they import eagerly must use only the standard library.
"""
