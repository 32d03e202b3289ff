"""The reports of `mast-ci coverage`."""
