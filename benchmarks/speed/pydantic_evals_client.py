"""The peer: pydantic-evals' own model judge on each trace, 16 at a time."""

import sys
from pathlib import Path

from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import LLMJudge

model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=sys.argv[2], api_key="unused"))
cases = [Case(name=file.stem, inputs=file) for file in sorted(Path(sys.argv[1]).iterdir())]
judge = LLMJudge(rubric="The run shows no MAST failure mode.", model=model)
dataset = Dataset(name="traces", cases=cases, evaluators=[judge])
report = dataset.evaluate_sync(Path.read_text, max_concurrency=16, progress=False)
assert all(case.assertions for case in report.cases) and len(report.cases) == len(cases)
