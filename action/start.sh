#!/usr/bin/env bash
# Runs one step of the Action on the gate's Python 3.15. The job's PATH and `python` are not modified.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."

exit_with_error() {
  echo "::error title=mast-ci::$*"
  exit 2
}

find_runner_python() {
  for python in python3 /usr/bin/python3 python3.{15..9} "${RUNNER_TOOL_CACHE:-}"/Python/3.*/*/bin/python3; do
    if "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  return 1
}

runner_python=$(find_runner_python) ||
  exit_with_error "The Action needs Python 3.9 or later on the runner. Add actions/setup-python before it."

gate_python=$("$runner_python" -I -S action/bootstrap.py "${RUNNER_TOOL_CACHE:-$RUNNER_TEMP}/mast-ci/python") ||
  exit_with_error "The runner has no Python 3.15, and installing one failed; see the output above." \
    "The installation needs pip or venv, and a download from the internet or UV_PYTHON_INSTALL_MIRROR." \
    "Alternatively, put python3.15 on the runner's PATH."

# -E and -S keep the project's PYTHONPATH and packages out of steps that hold a secret.
exec "$gate_python" -B -E -S -u -m action "$@"
