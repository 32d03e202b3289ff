"""Runs the review of agent definitions, standalone or before the trials of `run`."""

from glob import glob

from mast_ci.config.suite import Suite
from mast_ci.errors import MastError
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.shards import ShardSelector
from mast_ci.reports.spec.terminal import print_findings
from mast_ci.reports.spec.writer import write_spec_reports
from mast_ci.results.spec import SpecResults
from mast_ci.results.store import write_results
from mast_ci.spec.definitions import DefinitionQuery, LoadedDefinitions, read_definitions
from mast_ci.spec.model_review import ModelReviewer
from mast_ci.spec.redaction import DefinitionRedactor
from mast_ci.spec.review import SpecReviewer
from mast_ci.spec.verdict import apply_spec_policy, validate_rule_ids

DEFAULT_NAME = "spec"
"""The default gate name, which gives the review a separate comment from that of `run`."""


def review_definitions(definitions: LoadedDefinitions, job: JobContext) -> SpecResults:
    """Review `definitions` without applying the policy, sharing the job's LLM cache, budget and batch."""
    validate_rule_ids(job.policy.spec)
    client, settings = job.grader.llm_client, job.grader.settings
    model_reviewer = ModelReviewer(client, settings) if client else None
    return SpecReviewer(DefinitionRedactor(job.redactor), job.format_path, model_reviewer).review_definitions(
        definitions
    )


def review_suite_definitions(
    suite: Suite, job: JobContext, shard: ShardSelector | None
) -> SpecResults | None:
    """Review the `spec` paths of `suite`. Return None except for the first shard, so that it runs once."""
    if shard and shard.index > 1:
        return None
    paths = []
    for index, pattern in enumerate(suite.config.spec):
        # Path.glob does not accept absolute patterns.
        names = sorted(glob(pattern, root_dir=suite.directory, recursive=True))  # noqa: PTH207
        if not names:
            hint = "Specify a file, a directory or a glob, relative to this file."
            raise suite.document.create_error(["spec", index], f"spec: '{pattern}' matches no file", hint)
        paths += [suite.directory / name for name in names]
    results = review_definitions(read_definitions(DefinitionQuery(paths)), job)
    if results.unreadable:
        # The job cannot pass, so stop before running any trial.
        print_findings(apply_spec_policy(results, job.policy, job.start_time.date()))
        raise MastError("\n".join(results.unreadable))
    return results


def add_review_metadata(results: SpecResults, job: JobContext) -> SpecResults:
    """Close the grader, and add the time, commit, usage and notes to the `results` of a standalone review."""
    job.grader.close()
    metadata = {
        "created": job.start_time,
        "commit": job.commit,
        "usage": job.grader.judge_info.usage,
        "notes": [*results.notes, *job.grader.notes],
    }
    return results.model_copy(update=metadata)


def finalize_review(results: SpecResults, job: JobContext) -> SpecResults:
    """Apply the policy, then write `results.json` before the reports, which a custom template can break."""
    name = job.name or results.name or DEFAULT_NAME
    results = results.model_copy(update={"policy": job.policy.to_dict(), "name": name})
    results = apply_spec_policy(results, job.policy, job.start_time.date())
    write_results(results, job.output_directory)
    write_spec_reports(results, job.output_directory, job.template_directory, job.run_url)
    return results
