"""Importing this module before the models makes their attribute docstrings the field descriptions.

The package leaves that option off, because pydantic would parse each model's source at every start.
"""

from mast_ci.parsing.validation import StrictModel
from mast_ci.results.record import Record

for base in (StrictModel, Record):
    base.model_config["use_attribute_docstrings"] = True
