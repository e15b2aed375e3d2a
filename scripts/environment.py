"""Set up .venv for the other scripts. They need nothing but Python itself."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
VENV = REPOSITORY / ".venv"

_DECLARATIONS = ("requirements.txt", "constraints.txt", "pyproject.toml")


def python_in(venv: Path) -> Path:
    return venv / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def run(*command: object, cwd: Path | None = None, **variables: str) -> None:
    """Run a program, and end this one with its status if it fails."""
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=os.environ | variables)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        status = process.wait() or 1  # it got the same signal, and is saving its work
    if status:
        sys.exit(status)


def set_up(*, for_tests: bool = False) -> Path:
    """Install the versions of constraints.txt, unless they are there. Return .venv's Python."""
    python = python_in(VENV)
    if sys.version_info < (3, 11) and not python.exists():
        sys.exit(f"error: {sys.executable} is too old. Run this with Python 3.11 or later.")
    declared = b"".join((REPOSITORY / name).read_bytes() for name in _DECLARATIONS)
    mark = VENV / f"installed-{'tests' if for_tests else 'demo'}"
    if mark.exists() and mark.read_text() == hashlib.sha256(declared).hexdigest():
        return python

    print(f"Installing into {VENV}. The first time, this downloads several GB.", file=sys.stderr)
    if not python.with_stem("pip").exists():
        run(sys.executable, "-m", "venv", VENV)
    install = python, "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"
    run(*install, "setuptools", "--requirement", "requirements.txt", cwd=REPOSITORY)
    if for_tests:  # an isolated build would take the newest setuptools
        run(*install, "--no-build-isolation", "--editable", ".[dev]", cwd=REPOSITORY)
    mark.write_text(hashlib.sha256(declared).hexdigest())
    return python
