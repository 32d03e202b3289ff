#!/bin/sh
# Installs mast-ci in /opt/mast-ci with a Python 3.15 that is not added to PATH.
# The base image's `python` and `python3` remain the agent's interpreter.
set -eu

source_directory=$1
prefix=/opt/mast-ci
existing_python=$(command -v python || true)

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

# Prints an interpreter of the base image that can run bootstrap.py and create a virtual environment.
find_base_python() {
  for python in python3 /usr/bin/python3 python3.15 python3.14 python3.13 python3.12 python3.11; do
    if "$python" -I -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
      command -v "$python"
      return
    fi
  done
  return 1
}

# Usage: install_packages APK_PACKAGE APT_PACKAGE...
install_packages() {
  apk_package=$1
  shift
  if command -v apt-get >/dev/null; then
    apt-get update &&
      DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@" ca-certificates &&
      rm -rf /var/lib/apt/lists/*
  elif command -v apk >/dev/null; then
    apk add --no-cache "$apk_package" ca-certificates
  fi
}

find_base_python >/dev/null || install_packages python3 python3 python3-venv || true
base_python=$(find_base_python) ||
  exit_with_error "the base image has no Python 3.9 or later, and apt or apk could not install one." \
    "Choose a newer base image, such as Debian 12, or install Python in it."

# Only the control needs git, and it reports a missing git itself.
command -v git >/dev/null || install_packages git git || true

gate_python=$("$base_python" -I -S "$source_directory/action/bootstrap.py" "$prefix/python") ||
  exit_with_error "the base image has no Python 3.15, and downloading one failed." \
    "Set the build argument UV_PYTHON_INSTALL_MIRROR, or choose a base image that has python3.15."

"$gate_python" -I -m venv "$prefix"
"$prefix/bin/python" -I -m pip install --no-cache-dir \
  --constraint "$source_directory/action/constraints.txt" "$source_directory"

# -I isolates mast-ci from the project's PYTHONPATH and user site-packages.
printf '#!/bin/sh\nexec %s/bin/python -I -u -m mast_ci "$@"\n' "$prefix" >"$prefix/bin/mast-ci"
cp "$source_directory/action/image/as-project.sh" "$prefix/bin/as-project"
chmod 755 "$prefix/bin/mast-ci" "$prefix/bin/as-project"
mkdir -p /usr/local/bin
ln -sf "$prefix/bin/mast-ci" /usr/local/bin/mast-ci

# Where the base image has no `python` command, it becomes an alias of the base image's own interpreter.
[ -n "$existing_python" ] || ln -sf "$(command -v python3 || echo "$base_python")" /usr/local/bin/python
