"""The base class of stored records."""

from pydantic import ConfigDict

from mast_ci.parsing.validation import DeferredModel


class Record(DeferredModel):
    """A stored record. It ignores unknown fields, so that other harnesses can produce input for the gate."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
