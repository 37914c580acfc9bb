# shellcheck shell=bash
# What the lanes share. A lane works in a temporary folder, or in the new folder that is its one
# argument, which is then kept.
set -euo pipefail

lanes=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
checkout=$(dirname "$lanes")

step() { printf '\n== %s [%d s]\n' "$*" "$SECONDS"; }

fail() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

need() { # PROGRAM WHERE-FROM
  command -v "$1" >/dev/null || fail "$1 is not on PATH. Install $2."
}

# The files that git would ship, uncommitted edits included. Builds and caches then miss the checkout.
copy_checkout() { # DIR
  mkdir -p "$1"
  git -C "$checkout" ls-files -z --cached --others --exclude-standard |
    tar -C "$checkout" --null --ignore-failed-read -T - -cf - | tar -C "$1" -xf -
}

# Builds the sdist, and the wheel from it, into $work/dist.
build_distributions() { # SOURCE
  python3 -m venv "$work/builder"
  "$work/builder/bin/pip" install --quiet build
  "$work/builder/bin/python" -m build --outdir "$work/dist" "$1" >"$work/build.log" 2>&1 ||
    fail "the build failed: $(cat "$work/build.log")"
}

# The path as a program under Wine sees it.
windows_path() { echo "Z:${1//\//\\}"; }

# A virtual environment with the torch that CI uses.
venv_with_torch() { # DIR
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet torch==2.13.0
}

conda_create() { # DIR ARGUMENT...
  need micromamba "it from conda-forge"
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

finish() {
  local status=$?
  # A Wine server outlives its programs, and would write into the folder as it is removed.
  [ ! -d "$work/wine/prefix" ] || WINEPREFIX=$work/wine/prefix wineserver --kill 2>/dev/null || :
  [ -n "$keep" ] || rm -rf "$work"
  [ "$status" != 0 ] || step "$(basename "$0") passed"
}

if [ $# -gt 1 ] || [[ ${1:-} == -* ]]; then
  echo "usage: $0 [NEW-FOLDER]" >&2
  exit 2
fi
keep=${1:-}
if [ -n "$keep" ]; then
  [ ! -e "$keep" ] || fail "$keep exists. Name a new folder."
  work=$(realpath -m "$keep")
  [[ $work/ != "$checkout"/* ]] || fail "$keep is inside the checkout. Name a folder outside it."
  mkdir -p "$work"
else
  work=$(mktemp -d)
fi
trap finish EXIT
cd "$work"

# A user's shell has none of these.
unset PYTHONPATH PYTHONHOME PYTHONDONTWRITEBYTECODE PYTHONIOENCODING PYTHONUTF8 VIRTUAL_ENV \
  NUMBA_CACHE_DIR "${!KEELRL_@}"
export LC_ALL=C.UTF-8 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
