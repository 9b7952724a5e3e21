#!/bin/sh
# Run the quick tests at the lowest versions that pyproject.toml allows. Usage: make lowest
set -eu
cd "$(dirname "$0")/.."
uv=.venv/bin/uv
venv=.cache/lowest

python=.venv/bin/python
for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python; do
    if "$candidate" -c '' 2>/dev/null; then
        python=$candidate
        break
    fi
done

$uv venv --quiet --clear --python "$python" $venv
$uv pip compile pyproject.toml --quiet --python $venv --extra otel --resolution lowest-direct --output-file $venv/floors.txt
# As overrides, or the test tools' own requirements would raise them.
$uv pip install --quiet --python $venv --overrides $venv/floors.txt --editable '.[test]'
$venv/bin/python --version
if [ $# -eq 0 ]; then
    set -- -n 3 --dist worksteal \
        tests/ca/test_authority.py tests/ca/test_bundle.py tests/compat tests/dialects tests/guard tests/report \
        tests/settings tests/admin/test_api.py tests/admin/test_commands.py tests/engine/test_streams.py \
        tests/engine/test_websocket.py tests/notify/test_events.py tests/notify/test_targets.py \
        tests/runner/test_outcomes.py tests/runner/test_gateways.py tests/test_help.py
fi
exec $venv/bin/pytest "$@"
