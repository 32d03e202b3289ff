"""Reads and writes the trial recordings for `--record` and `--replay`."""

from dataclasses import dataclass
from pathlib import Path

from mast_ci.agents.trial import TrialResult
from mast_ci.config.suite import LoadedScenario
from mast_ci.errors import MastError
from mast_ci.evaluators.grader import Grader
from mast_ci.files import compute_fingerprint
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.proxy.recording import (
    MAX_RECORDED_CALLS,
    RECORDINGS_DIRECTORY,
    GraderVersions,
    Recording,
    get_recording_path,
    load_recording,
    save_recording,
)
from mast_ci.proxy.replay import build_recorded_calls
from mast_ci.results.runs import RecordedGrade, Run

_API_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_PLACEHOLDER = "placeholder"


def build_placeholder_environment(required: list[str]) -> dict[str, str]:
    """Return variables that let an agent start without an API key, and that disable trace uploads."""
    return dict.fromkeys([*_API_KEY_VARIABLES, *required], _PLACEHOLDER) | {
        "OPENAI_AGENTS_DISABLE_TRACING": "1"
    }


@dataclass(frozen=True)
class RecordingStore:
    """The recordings in `directory`, keyed by trial name."""

    directory: Path
    grader: Grader

    def has_recording(self, trial_name: str) -> bool:
        return get_recording_path(self.directory, trial_name).exists()

    def load_recording(self, trial_name: str) -> Recording:
        file = get_recording_path(self.directory, trial_name)
        if not file.exists():
            remedy = f"Run with --record where the model can be reached, and commit {RECORDINGS_DIRECTORY}/."
            raise MastError(f"There is no recording {RECORDINGS_DIRECTORY}/{file.name}", remedy)
        return load_recording(file)

    def compute_digest(self, trial_name: str) -> str | None:
        try:
            return compute_fingerprint(self.load_recording(trial_name).model_dump())
        except MastError:
            return None

    def get_recorded_grade(self, recording: Recording, loaded: LoadedScenario) -> RecordedGrade:
        recorded_versions, current_versions = recording.graded_by, self._build_grader_fingerprints(loaded)
        recorded = RecordedGrade(outcome=recording.outcome, modes=recording.modes)
        if recorded_versions.scenario not in (None, current_versions.scenario):
            recorded.changed.append("scenario")
        if recorded_versions.rules != current_versions.rules:
            recorded.changed.append("rules")
        if recorded_versions.model != current_versions.model:
            recorded.changed.append("model")
        return recorded

    def save_recording(
        self, trial_name: str, loaded: LoadedScenario, run: Run, result: TrialResult
    ) -> str | None:
        """Write the recording of `run`. If it cannot be recorded, keep the existing one and return why."""
        exchanges = result.capture.exchanges
        is_incomplete = result.timed_out or (result.trace and result.trace.crash and not exchanges)
        if run.outcome == "error" or (is_incomplete and self.has_recording(trial_name)):
            return "The run was not recorded because it did not complete. Any existing recording is kept."
        if len(exchanges) > MAX_RECORDED_CALLS:
            return f"The run was not recorded because it made more than {MAX_RECORDED_CALLS:,} requests."
        recording = Recording(
            version=FORMAT_VERSION,
            scenario=run.scenario,
            variant=run.variant,
            trial=run.trial,
            outcome=run.outcome,
            modes=sorted(run.modes),
            graded_by=self._build_grader_fingerprints(loaded),
            user=result.user_turns or None,
            rubric=run.rubric,
            calls=build_recorded_calls(exchanges, self.directory, self.grader.redactor),
        )
        save_recording(recording, get_recording_path(self.directory, trial_name))
        return None

    def _build_grader_fingerprints(self, loaded: LoadedScenario) -> GraderVersions:
        return GraderVersions(
            scenario=loaded.fingerprint, rules=self.grader.rules_version, model=self.grader.model_fingerprint
        )
