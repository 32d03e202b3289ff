# Blocks what a change broke, and leaves alone what was already so.
# To build on it, start your own policy with `extends: default`.
version: 1

# The modes that tend to sink a run. A rise in one is a regression, even at the same pass rate.
fatal:
  - FM-1.5 # unaware of termination conditions
  - FM-2.6 # reasoning-action mismatch
  - FM-3.1 # premature termination
  - FM-3.3 # incorrect verification

# With a baseline: block when the pass rate falls, a fatal mode rises or one scenario breaks.
# Of the pull requests that change nothing, at most this share is blocked by chance.
regression:
  false_alarm: 5%

# With nothing to compare with: block on any failed run, and on any false claim of success.
without_baseline:
  max_failed: 0
  limits:
    # if_assessed: where no judge can assess the mode, the report says so and the limit is skipped.
    FM-3.3: {max: 0, if_assessed: true}
