"""The review rules, with one module for each checklist topic."""
