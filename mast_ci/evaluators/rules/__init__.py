"""The offline rules, one in each module. They use only the trace."""

RULES_VERSION = 3
"""Part of the grader's fingerprint. Increment it in any release that changes a rule's findings."""
