"""Renderers for the review of agent definitions."""
