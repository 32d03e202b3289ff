- id: mast-ci-spec
  name: mast-ci spec
  description: Reviews the agent definitions that a commit changes.
  language: python
  # Overrides the project's default_language_version, which may be older.
  language_version: python3.15
  entry: mast-ci spec --changed --out=.mast-cache/pre-commit
  files: '(?i)\.(ya?ml|json|py|md|txt|prompt|j2|jinja)$'
  # The files of one system must be passed to a single process.
  require_serial: true
