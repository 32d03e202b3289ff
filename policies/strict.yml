# The default preset, and two limits that hold with or without a baseline.
# Limits are literal, so an agent that shows these modes now and then can trip them by chance.
version: 1
extends: default

limits:
  # No run may declare success against the evidence.
  FM-3.3: {max: 0, if_assessed: true}
  # Faults of specification and system design (FM-1.1 to FM-1.5) in at most one run of ten.
  FC1: {max_rate: 10%, if_assessed: true}
