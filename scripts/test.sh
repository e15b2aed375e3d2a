#!/usr/bin/env bash
# Runs test.py with $PYTHON, or else python3.
exec "${PYTHON:-python3}" "$(dirname "${BASH_SOURCE[0]}")/test.py" "$@"
