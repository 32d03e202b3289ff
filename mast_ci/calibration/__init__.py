"""Measures the agreement of a judge, or of a second labeller, with a label file."""
