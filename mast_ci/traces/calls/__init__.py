"""Model calls, whose requests repeat the conversation history, and their merging into one trace."""
