"""Usage: python scripts/test_versions.py oldest|newest [PYTEST_ARGUMENT...]

Test the oldest versions that requirements.txt allows, on Python 3.11, or the newest that exist
today, on Python 3.14. uv finds or downloads that Python. With no argument for pytest it runs a
short set from end to end, and with `tests` the whole suite.
"""

import sys
import tomllib

from environment import REPOSITORY, python_in, run, set_up

_ENDS = {"oldest": ("3.11", "lowest-direct"), "newest": ("3.14", "highest")}
_SHORT_SET = (
    "tests/models/test_families.py::test_tensors_equal_the_pipeline",
    "tests/end_to_end/test_format1.py",
    "tests/models/test_overrides.py",
    "tests/media/test_pictures.py",
    "tests/engine/test_ranks.py::test_tensors_equal_stock_diffusers[launch-3-4]",
    "tests/end_to_end/test_released.py",
    "tests/core/test_systems.py",
    "tests/models/test_tokenizer.py",
    "tests/media/test_video.py",
)


def main(end: str, arguments: list[str]) -> None:
    uv, venv = (set_up(for_tests=True), "-m", "uv", "--quiet"), REPOSITORY / f".venv-{end}"
    version, resolution = _ENDS[end]
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    tools = project["optional-dependencies"]["dev"]
    install, python = (*uv, "pip", "install", "--python", venv), python_in(venv)

    run(*uv, "venv", "--clear", "--seed", "--python", version, venv)
    run(*install, *tools)
    wanted = "--requirement", "pyproject.toml", "--extra=heic", "--extra=parquet"
    run(*install, "--upgrade", f"--resolution={resolution}", *wanted, cwd=REPOSITORY)
    libraries = "torch", "diffusers", "transformers", "av", "pillow"
    report = (
        f"from importlib.metadata import version; print(*[(n, version(n)) for n in {libraries}])"
    )
    run(python, "-c", report)
    if end == "newest":  # scripts/test.py sees the types of one Python and one system alone
        run(python, "-m", "mypy", "--platform=win32", cwd=REPOSITORY)
    pytest = "pytest", "--numprocesses=2", "--dist=loadfile", *(arguments or _SHORT_SET)
    run(python, "-m", *pytest, cwd=REPOSITORY, OMP_NUM_THREADS="1")


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in _ENDS:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:])
