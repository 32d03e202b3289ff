# Reports the verdict that the default preset would give, and always exits 0.
# Use it while a team learns what the gate finds, then switch to `default`.
version: 1
extends: default
advisory: true
