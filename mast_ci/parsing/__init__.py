"""Parsing and validation of YAML, CSV and field values, shared by configuration and stored records."""
