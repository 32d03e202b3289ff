#!/bin/sh
# as-project setup SCRIPT     runs the project's setup, which may install packages without being root
# as-project run COMMAND...   runs a command that sees those packages
# The packages are installed under $HOME, which persists between containers.
set -eu

venv=$HOME/venv
mode=$1
shift

# Unlike --system-site-packages, this also keeps the packages of a virtual environment in the image.
inherit_script='import site; print("import site", *(f"site.addsitedir({p!r})" for p in site.getsitepackages()), sep="; ")'

if [ "$mode" = setup ]; then
  if python3 -m venv "$venv"; then
    site_packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    python3 -c "$inherit_script" >"$site_packages/image.pth"
  else
    rm -rf "$venv"
  fi
  if command -v bash >/dev/null; then
    set -- bash -eo pipefail -c "$1"
  else
    set -- sh -ec "$1"
  fi
fi

export NPM_CONFIG_PREFIX="$HOME/.local" PATH="$HOME/.local/bin:$PATH"
if [ -d "$venv" ]; then
  export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
fi
exec "$@"
