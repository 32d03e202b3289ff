"""Writes the JSON Schemas in mast_ci/schemas from the code."""

import json
from pathlib import Path

import field_descriptions  # noqa: F401
from pydantic import TypeAdapter

from mast_ci.config.policy import Policy
from mast_ci.config.settings import Config, Scenario
from mast_ci.config.system_spec import SystemSpec
from mast_ci.results.coverage import CoverageResults
from mast_ci.results.job_results import Results
from mast_ci.results.spec import SpecResults

SCHEMA_DIRECTORY = Path(__file__).parents[1] / "mast_ci" / "schemas"
MODELS_BY_NAME = {
    "mast": Config,
    "scenarios": list[Scenario] | Scenario,
    "policy": Policy,
    "results": Results,
    "coverage": CoverageResults,
    "spec": SystemSpec,
    "spec-results": SpecResults,
}


def build_schemas() -> dict[Path, str]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        SCHEMA_DIRECTORY / f"{name}.schema.json": json.dumps(
            dialect | TypeAdapter(model).json_schema(), indent=1
        )
        + "\n"
        for name, model in MODELS_BY_NAME.items()
    }


if __name__ == "__main__":
    for file, text in build_schemas().items():
        file.write_text(text, encoding="utf-8")
