#!/usr/bin/env bash
# Runs the Python tests on the wheel in dist/: test-versions.sh 'PYTHON:TORCH...' [PYTEST FLAGS]
set -euo pipefail

pairs=$1
shift
for pair in $pairs; do
    python=${pair%:*} torch=${pair##*:}
    venv=build/versions/$(basename "$python")-torch$torch
    echo "== $python, torch $torch"
    [ -d "$venv" ] || uv venv --quiet --python "$python" "$venv"
    uv pip install --quiet --python "$venv/bin/python" --reinstall-package instep \
        "torch==$torch" -r requirements-dev.txt dist/*.whl
    "$venv/bin/python" -m pytest "$@"
done
