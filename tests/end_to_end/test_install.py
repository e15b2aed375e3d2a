"""The package works once it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import REPOSITORY, SMALL_BUCKETS, need_linux, read_rows, words


def run(*arguments, **options):
    done = subprocess.run(words(arguments), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(tmp_path, root, origin):
    need_linux()
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPOSITORY / "latentprep", source / "latentprep")
    for name in ("pyproject.toml", "requirements.txt", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    pip, offline = [sys.executable, "-m", "pip"], "--no-deps --no-index --no-build-isolation"
    if origin == "wheel":
        run(pip, "wheel", offline, source, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
        launcher = [sys.executable, *words(["-m torch.distributed.run --standalone -m latentprep"])]
    else:
        for step in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.com commit -m x",
        ):
            run("git", step, cwd=source)
        package, launcher = f"git+{source.as_uri()}", [site / "bin/latentprep"]
    run(pip, "install", offline, [package], "--target", site)
    elsewhere = {"cwd": root, "env": os.environ | {"PYTHONPATH": str(site)}}

    run(launcher, "prepare --data-root . --output-dir out", SMALL_BUCKETS, **elsewhere)

    assert len(read_rows(root / "out/data.jsonl")) == 3
    code = "import inspect, latentprep; print(inspect.getfile(latentprep.TrainingLoader))"
    where = run([sys.executable, "-c", code], **elsewhere)
    assert where.startswith(str(site))
