"""What differs between operating systems, and between the ways in which workers start."""

import errno
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from PIL import Image

from dataset import TrainingLoader
from latentprep.core.hashing import stamp_of
from latentprep.core.systems import command_line
from tests.support.commands import REPOSITORY, is_gone, wait_until, write_lists
from tests.support.known_media import cards

ORPHAN = """
import os, subprocess, sys
platform = sys.argv[1]
child = f'''
import os, psutil, sys, time
from latentprep.core.systems import end_with_parent
sys.platform = {platform!r}
end_with_parent({os.getpid()})
print(os.getpid(), flush=True)
time.sleep(100)
'''
subprocess.run([sys.executable, "-c", child])
"""
WORDS = ["--id_token", "it's $HOME; `ls` & (more)", "a\tb\n雪", "C:\\a b\\c.txt", "‘x’", "--a=1.5"]
WORDS += ["512", "007", "1e3"]


def test_a_file_that_was_overwritten_with_its_old_date_has_a_new_stamp(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(b"one")
    before, status = stamp_of(path), path.stat()
    assert stamp_of(path) == before
    time.sleep(0.05)  # a tick of the file system's clock

    path.write_bytes(b"two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert stamp_of(path) != before


def test_a_rerun_replaces_the_manifest_under_a_loader(root, prepare):
    loader = TrainingLoader(prepare(root).folder, evaluation=True)
    write_lists(root, {"0.mkv": "a new caption"})

    run = prepare(root)

    assert (run.status, [row["prompt"] for row in run.rows]) == (0, ["a new caption"]), run.log
    served = {next(loader)["prompts"][0] for _ in range(3)}
    assert served == {f"clip number {number}" for number in range(3)}


@pytest.mark.parametrize("platform", dict.fromkeys([sys.platform, "darwin"]))
def test_a_worker_ends_with_its_parent(platform):
    command = [sys.executable, "-c", ORPHAN, platform]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=REPOSITORY) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        worker.parent().kill()
        parent.wait()

    wait_until(lambda: is_gone(worker), seconds=20)


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_printed_command_gives_its_words_back(monkeypatch, platform):
    shell = shutil.which("bash" if platform == "linux" else "pwsh")
    if not shell or (platform, sys.platform) == ("linux", "win32"):
        pytest.skip("needs that shell")
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(sys, "platform", platform)
        line = command_line([*echo, *WORDS])

    printed = subprocess.run([shell, "-c", line], capture_output=True, check=True).stdout

    assert json.loads(printed) == WORDS


def test_hooks_may_be_lambdas_where_workers_are_not_forked(tmp_path):
    Image.fromarray(cards(1)[0]).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("a card")
    suffix, method = ", shouted", multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        loader = TrainingLoader.from_sources(
            tmp_path, transform_caption=lambda text: text.upper() + suffix, num_workers=1
        )
        assert next(loader)["prompts"] == ["A CARD, shouted"]
        loader.close()
    finally:
        multiprocessing.set_start_method(method, force=True)


def test_a_file_system_without_flock(root, prepare, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)

    assert [prepare(root, tensors=False).status for _ in range(2)] == [0, 0]
