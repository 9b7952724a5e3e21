#!/bin/sh
# Install this checkout into .venv at the pinned versions. Usage: scripts/install.sh [EXTRAS]
set -eu
cd "$(dirname "$0")/.."
target=".${1:+[$1]}"

suits() {
    "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

find_python() {
    # .python-version steers pyenv's shims, but fails them all if 3.13 is not among its versions.
    for candidate in python3.13 python3.12 python3 python3.14 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-4]*/bin/python; do
        if suits "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

if command -v uv >/dev/null 2>&1; then
    # With no suitable Python on the machine, uv downloads one.
    [ -x .venv/bin/python ] || uv venv --quiet --python "$(find_python || cat .python-version)" .venv
    uv pip install --quiet --python .venv --constraint constraints.txt --editable "$target"
    exit
fi

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    python=$(find_python) || {
        echo "unstall needs Python 3.12 or newer, with its venv module. Install that or uv, and try again." >&2
        exit 1
    }
    "$python" -m venv .venv
fi
.venv/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable "$target"
