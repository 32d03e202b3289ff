#!/usr/bin/env bash
# Written by `mast-ci init`. Unpacks the copy of mast-ci beside it, and runs one step of its Action.
set -euo pipefail

archive=$(dirname "${BASH_SOURCE[0]}")/../mast-ci.tar.gz
source=$RUNNER_TEMP/mast-ci-source-$(cksum <"$archive" | cut -d' ' -f1)
if [ ! -e "$source/unpacked" ]; then
  mkdir -p "$source"
  tar -xzmf - -C "$source" <"$archive"
  touch "$source/unpacked"
fi
exec bash "$source/action/start.sh" "$@"
