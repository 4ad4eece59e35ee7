#!/bin/sh
# Usage: install.sh SOURCE PREFIX EXTRAS
# Installs gpumeth into a new virtual environment, with its kernels compiled. All images run this.
set -eu

python3 -m venv "$2"
"$2/bin/pip" install --no-cache-dir "$1[$3]"

# Nothing but the kernels may stay behind.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
env -u NUMBA_CACHE_DIR XDG_CACHE_HOME="$scratch" MPLCONFIGDIR="$scratch" \
  "$2/bin/gpumeth" doctor --compile --portable
chmod -R a+rX "$2"
