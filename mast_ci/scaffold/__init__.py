"""Project detection and file generation for `mast-ci init`."""
