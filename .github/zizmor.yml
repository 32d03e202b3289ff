rules:
  unpinned-uses:
    config:
      policies:
        # Workflows that users copy name releases. action.yml pins by hash, and is checked without this file.
        actions/*: ref-pin
        astral-sh/setup-uv: ref-pin
        github/codeql-action/*: ref-pin
        YOUR-ORG/mast-ci: ref-pin
