"""The models of the files that users write, and their loaders."""
