"""Joins the stages, for the commands and the pytest plugin."""
