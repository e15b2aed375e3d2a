#!/usr/bin/env bash
# Runs demo.py with $PYTHON, or else python3.
exec "${PYTHON:-python3}" "$(dirname "${BASH_SOURCE[0]}")/demo.py" "$@"
