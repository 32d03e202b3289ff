"""The checks that turn runs, a policy and a baseline into a verdict. No I/O, clock or environment access."""
