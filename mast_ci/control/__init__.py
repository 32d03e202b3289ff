"""The control: the target branch's agent, in an isolated checkout and environment."""
