"""The `Report` view model and its renderers. Nothing in this package affects the verdict."""
