"""Resolves the base commit for `run`, and prepares its agent when the gate requires the control."""

import re
from collections.abc import Mapping, Set
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mast_ci.agents.runner import TrialRunner
from mast_ci.ci.job import detect_ci_job
from mast_ci.config.agent import Variant
from mast_ci.config.loader import CONFIG_NAMES
from mast_ci.config.secrets import create_project_redactor
from mast_ci.config.settings import Config
from mast_ci.config.suite import Suite
from mast_ci.config.tools import ToolsByScenario
from mast_ci.control.base_agent import BaseAgent, EnvironmentModifiedError, load_base_config
from mast_ci.control.base_suite import BaseSuite
from mast_ci.control.checkout import Checkout, remove_stale_checkouts
from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint
from mast_ci.gate.renames import match_renamed_variants
from mast_ci.git import GitRepository
from mast_ci.pipeline.concurrency import resolve_concurrency
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.null_agent import replace_agent_with_null, run_null_trials
from mast_ci.pipeline.output_directory import CONTROL_DIRECTORY
from mast_ci.pipeline.trial_runner import CheckoutTarget, GradedTrialRunner
from mast_ci.results.comparison import MAX_CHANGED_FILES, ControlInfo, IsolationIssue
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run, VariantInfo
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.redaction.scope import use_redactor


class ControlSession:
    """Owns the control's checkout and agent for the duration of one job."""

    def __init__(
        self,
        suite: Suite,
        job: JobContext,
        environment: Mapping[str, str],
        job_id: str,
        exit_stack: ExitStack,
    ) -> None:
        """Closing `exit_stack` removes the checkout."""
        self._suite = suite
        self._job = job
        self._environment = environment
        self._job_id = job_id
        self._exit_stack = exit_stack
        self._redactor = job.redactor
        """After `prepare_agent`, it knows the secrets of both commits."""
        self.base_commit: str | None = None
        """The resolved base, which is set even in a job with no control."""
        self.agent: BaseAgent | None = None
        self._variants: dict[str | None, Variant | None] = {}
        self.base_suite: BaseSuite | None = None
        self.notes: list[str] = []
        self.info: ControlInfo | None = None
        """None in a job with no control."""
        self.trial_runner: GradedTrialRunner | None = None
        """Runs the base's scenarios on the base's agent, after `prepare_agent` has succeeded."""

    def resolve_base(self, against: str, shard_count: int, generated_directories: list[Path]) -> None:
        """Resolve `against`, a git ref or `auto`, and set `info`. Raises MastError for an unknown ref."""
        ci, is_auto = detect_ci_job(self._environment), against.lower() == "auto"
        if is_auto and not ci.base_commit:
            return
        name = (
            ci.base_name
            if ci.base_name and (is_auto or against == ci.base_commit)
            else _abbreviate_ref(against)
        )
        self.info = ControlInfo(name=name, shards=shard_count)
        try:
            repository = GitRepository(self._suite.directory, self._environment)
            commit = repository.resolve_commit(
                ci.select_base_commit(repository.list_parent_commits()) if is_auto else against
            )
            if not (merge_base := repository.find_merge_base(commit)) and not is_auto:
                self.notes.append(
                    f"The control is the tip of {name}, since this clone lacks the merge base. "
                    "If the branch is behind it, run `git fetch --unshallow` first."
                )
            self.info.commit = commit = merge_base or commit
            remove_stale_checkouts(self._job_id)
            checkout = self._exit_stack.enter_context(
                Checkout(repository, self._environment, self._job.cancel_event, self._job_id)
            )
            config = load_base_config(self._suite, checkout, commit)
            self.info.settings = config.serialize_gate_settings(self._job.redactor)
            if not is_auto or config.control or self._suite.config.control:
                self.agent = BaseAgent(self._suite, config, checkout, commit, generated_directories)
                self._match_variants(config.variants)
                self._compare_definitions(self.agent)
        except MastError as error:
            if not (is_auto or self.info.commit):
                raise MastError(f"--against: {error.cause}", error.remedy) from error
            self._mark_unavailable(error)
        self.base_commit = self.info.commit
        if is_auto and not (self.agent or self._suite.config.control):
            self.info = None

    def collect_base_tools(self) -> ToolsByScenario:
        """Return the base's `tools`, by the candidate's scenario ids."""
        if not (self.agent and self.base_suite):
            return {}
        return {None: self.agent.config.tools} | {
            name: loaded.scenario.tools for name, loaded in self.base_suite.predecessors.items()
        }

    def prepare_agent(self, candidate_runner: GradedTrialRunner) -> ControlInfo:
        """Set up the checkout and `trial_runner`, and return the updated `info`.

        Raises EnvironmentModifiedError if the setup changed the candidate's environment, or JobCancelled.
        """
        assert self.info and self.agent
        base_agent, job = self.agent, self._job
        job.progress.report_message(f"Preparing the control on {self.info.name}.")
        try:
            with use_redactor(job.redactor):
                issues = base_agent.prepare_checkout()
            self._redactor = job.redactor.merge_secrets(self._create_base_redactor(base_agent))
            if missing := self._create_agent_runner(base_agent.config).get_missing_variables():
                raise MastError(f"its agent requires {', '.join(missing)}, which is not set", "Set it.")
        except OSError as error:
            self._mark_unavailable(
                MastError(f"it could not be set up: {error.strerror}", "Check the free disk space.")
            )
            return self.info
        except MastError as error:
            self._mark_unavailable(error)
            if isinstance(error, EnvironmentModifiedError):
                raise
            return self.info
        self.info.status = "sound"
        self.info.add_issues(issues, job.redactor.redact_text)
        runner = self.create_trial_runner(base_agent.config, candidate_runner)
        assert runner.target and self.base_suite
        target = replace(runner.target, scenarios=self.base_suite.predecessors)
        self.trial_runner = replace(runner, target=target)
        return self.info

    def detect_vacuous_checks(self, scenario_ids: Set[str]) -> None:
        """Record the `scenario_ids` whose edited `check` newly accepts an agent that does nothing.

        Call it before the first trial, whose side effects a check could accept. Raises
        EnvironmentModifiedError or JobCancelled.
        """
        base_suite, config = self.base_suite, self._suite.config
        if not (self.info and self.agent and base_suite):
            return
        edited = {
            loaded.scenario.id: loaded
            for loaded in self._suite.scenarios
            if loaded.scenario.id in scenario_ids and base_suite.has_edited_check(loaded.scenario.id)
        }
        if not edited:
            return
        runner = TrialRunner(
            replace_agent_with_null(config),
            self._suite.directory,
            self._environment,
            self._job.cancel_event,
            self._job_id,
        )
        predecessors = {
            scenario_id: base_suite.predecessors[scenario_id]
            for scenario_id, is_accepted in run_null_trials(
                runner, edited, self._job.redactor, resolve_concurrency(self._suite.config.agent)
            ).items()
            if is_accepted
        }
        if not predecessors:
            return
        try:
            self.agent.prepare_checkout()
        except EnvironmentModifiedError:
            raise
        except MastError, OSError:
            pass  # The base's check may need no setup. `prepare_agent` reports the error.
        runner = self._create_agent_runner(replace_agent_with_null(self.agent.config))
        accepted_on_base = run_null_trials(
            runner, predecessors, self._job.redactor, resolve_concurrency(self._suite.config.agent)
        )
        self.info.vacuous_checks = [name for name in predecessors if not accepted_on_base.get(name)]

    def check_shared_processes(self, candidate_runner: GradedTrialRunner) -> None:
        """Mark a prepared control as not isolated if one side can use a running process of the other."""
        if self.info and self.trial_runner:
            runners = (candidate_runner.runner, self.trial_runner.runner)
            known_causes = {issue.cause for issue in self.info.flaws}
            issues = (issue for runner in runners for issue in runner.find_shared_processes())
            self.info.add_issues(
                [issue for issue in issues if issue.cause not in known_causes], self._job.redactor.redact_text
            )

    def create_trial_runner(
        self, config: Config, template: GradedTrialRunner, root: Path | None = None
    ) -> GradedTrialRunner:
        """Return a runner for the candidate's scenarios in the checkout, with the agent of `config`.

        `root` is a copy of the checkout's root to run in instead.
        """
        assert self.agent
        merged_config = self._suite.config.model_copy(
            update={
                "agent": config.agent,
                "variants": config.variants,
                "services": config.services,
                "mcp": config.mcp,
            }
        )
        suite, runner = replace(self._suite, config=merged_config), self._create_agent_runner(config, root)
        redactor = self._redactor
        self._exit_stack.enter_context(runner.open_side(redactor))
        variants = self._variants if config is self.agent.config else index_variants(config.variants)
        target = CheckoutTarget(
            CONTROL_DIRECTORY, [self.agent.commit, self.agent.setup_command], variants, redactor
        )
        return replace(template, suite=suite, runner=runner, record=False, target=target)

    def _create_base_redactor(self, agent: BaseAgent) -> Redactor:
        if self.base_suite and self.base_suite.suite:
            return self.base_suite.suite.create_redactor(self._environment)
        settings = agent.config.model_dump(mode="json", exclude={"scenarios"})
        return create_project_redactor(agent.checkout.suite_directory, self._environment, settings)

    def _create_agent_runner(self, config: Config, root: Path | None = None) -> TrialRunner:
        assert self.agent
        checkout = self.agent.checkout
        container = {name: value for name, value in self._environment.items() if name == "MAST_CI_CONTAINER"}
        variables = checkout.environment | container
        root = root or checkout.root
        variables = {name: value.replace(str(checkout.root), str(root)) for name, value in variables.items()}
        directory = root / checkout.suite_directory.relative_to(checkout.root)
        return TrialRunner(config, directory, variables, self._job.cancel_event, self._job_id)

    def _mark_unavailable(self, error: MastError) -> None:
        assert self.info
        issue = IsolationIssue(cause=error.cause.rstrip("."), remedy=error.remedy)
        self.info.add_issues([issue], self._job.redactor.redact_text)
        self.info.status = "unavailable"

    def _compare_definitions(self, agent: BaseAgent) -> None:
        """Record how the base's definitions differ. A weakened check causes no failure, so this must always
        run.
        """
        info, job = self.info, self._job
        assert info
        self.base_suite = base_suite = BaseSuite(self._suite, agent)
        info.edited_checks = list(map(job.redactor.redact_text, base_suite.list_edited_files()))
        # If the base's suite cannot be loaded, a baseline identifies the new scenarios.
        if base_suite.suite or not job.baseline.results:
            info.new_scenarios = base_suite.list_new_scenarios()
        info.altered_scenarios = base_suite.list_modified_scenarios(job.redactor)
        info.only_scenarios_changed = base_suite.has_only_scenario_changes()
        info.may_write_traces = not info.only_scenarios_changed and agent.may_write_traces()
        info.policy = base_suite.load_policy(job.policy_flag)
        changed_files = base_suite.list_agent_changes()[:MAX_CHANGED_FILES]
        info.changed_files = list(map(job.redactor.redact_text, changed_files))
        info.blame_command = self._format_blame_command(agent.commit)

    def _format_blame_command(self, base_commit: str) -> str:
        config, job = self._suite.document.path, self._job
        arguments = [] if config.resolve() == Path(CONFIG_NAMES[0]).resolve() else [job.format_path(config)]
        return job.redactor.redact_text(
            job.format_command("blame", *arguments, "--against", base_commit[:12])
        )

    def _match_variants(self, base_variants: list[Variant]) -> None:
        """Match `base_variants` to the candidate's variants by name, and otherwise as renames."""
        assert self.info
        candidate_variants = self._suite.config.variants
        renames = match_renamed_variants(
            _build_variant_results(base_variants), _build_variant_results(candidate_variants)
        )
        self._variants = {
            renames.get(name, name): variant for name, variant in index_variants(base_variants).items()
        }
        self.info.new_variants = [
            variant.name for variant in candidate_variants if variant.name not in self._variants
        ]


def describe_variants(variants: list[Variant]) -> list[VariantInfo]:
    return [
        VariantInfo(name=variant.name, fingerprint=compute_fingerprint([variant.command, variant.env]))
        for variant in variants
    ]


def index_variants(variants: list[Variant]) -> dict[str | None, Variant | None]:
    return {variant.name: variant for variant in variants} or {None: None}


def _build_variant_results(variants: list[Variant]) -> Results:
    return Results.from_runs(
        [Run(scenario="", trial=1, outcome="unknown")], variants=describe_variants(variants)
    )


def _abbreviate_ref(ref: str) -> str:
    return (
        ref[:7]
        if re.fullmatch(r"[0-9a-f]{40,}", ref)
        else re.sub(r"^(refs/(heads|remotes)/)?(origin/)?", "", ref)
    )
