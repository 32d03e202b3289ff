"""Static review of agent definitions. User code is never executed or imported."""
