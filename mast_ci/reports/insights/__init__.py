"""Renderers for `mast-ci insights`."""
