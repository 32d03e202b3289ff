"""Builds pydantic's deferred schemas once in the server, in place of once in each trial."""

from __future__ import annotations

import sys
from contextlib import suppress

from .interpreter import is_installed_package


def list_built_schemas() -> list[tuple[str, str]]:
    """Return the module and the name of each pydantic model and adapter whose schema has been built."""
    schemas = []
    for module_name, module in sys.modules.copy().items():
        for name, value in vars(module).copy().items() if is_installed_package(module_name) else ():
            if issubclass(type(value), type):
                if vars(value).get("__pydantic_complete__") and value.__module__ == module_name:
                    schemas.append((module_name, name))
            elif type(value).__name__ == "TypeAdapter" and vars(value).get("pydantic_complete"):
                schemas.append((module_name, name))
    return schemas


def build_schemas(schemas: list[tuple[str, str]]) -> None:
    """Build the `schemas` that preloaded libraries defer to first use, which would be once in each trial."""
    for module_name, name in schemas:
        with suppress(Exception):
            value = vars(sys.modules[module_name])[name]
            getattr(value, "model_rebuild" if isinstance(value, type) else "rebuild")(
                _parent_namespace_depth=0
            )
