"""Entry point for `python -m action STEP`. Converts a step's error into an annotation and exit code 2."""

import os
import sys

from action import steps
from mast_ci.ci.job import load_github_job
from mast_ci.errors import MastError

STEPS = {
    "locate": steps.locate_install_cache,
    "prepare": steps.prepare_job,
    "fetch": steps.fetch_baseline_and_base,
    "setup": steps.run_setup,
    "gate": steps.run_gate,
    "recover": steps.recover_killed_gate,
    "publish": steps.publish_comments,
}


def main() -> None:
    job = load_github_job(os.environ)
    try:
        os.chdir(job.workspace or ".")
        STEPS[sys.argv[1]](job, os.environ)
    except (MastError, OSError) as error:
        job.write_annotation("error", str(error))
        sys.exit(2)


if __name__ == "__main__":
    main()
