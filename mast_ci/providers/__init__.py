"""One `ProviderFormat` for each model provider's API. `registry` selects the format of a call."""
