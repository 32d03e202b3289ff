"""Statistical analyses of many runs. Pure functions: no access to files, the clock or the environment."""
