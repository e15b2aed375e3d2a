"""A broken installation is named as such, and no file is blamed for it."""

import os
from importlib import metadata

import av
import pytest
from PIL import Image

from dataset import BucketSampler, VideoDataset
from latentprep.core.errors import RunError
from latentprep.engine.rank import _check_decoders_in_a_worker
from latentprep.media import installation
from tests.support.commands import launch
from tests.support.known_media import cards, write_video


@pytest.fixture(autouse=True)
def _no_earlier_verdict():
    installation.check_decoders.cache_clear()
    _check_decoders_in_a_worker.cache_clear()


def fail_with(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "function", "error", "library"),
    [
        (av, "open", TypeError("open() got an unexpected keyword argument"), "av"),
        (av, "open", av.error.InvalidDataError(1094995529, "Invalid data"), "av"),
        (Image.Image, "resize", ValueError("no such filter"), "pillow"),
    ],
)
def test_a_library_that_fails_on_everything(
    tmp_path, prepare, monkeypatch, owner, function, error, library
):
    write_video(tmp_path / "data/a.mp4", cards(9))
    Image.fromarray(cards(1)[0]).save(tmp_path / "data/b.png")
    with monkeypatch.context() as broken:
        broken.setattr(owner, function, fail_with(error))
        run = prepare(tmp_path / "data", tensors=False)

    assert run.status == 1
    assert f"error: {library} {metadata.version(library)} cannot decode" in run.log
    assert "a.mp4:" not in run.log
    assert "b.png:" not in run.log
    assert not (run.folder / "rejected.jsonl").exists()
    assert prepare(tmp_path / "data", tensors=False).rejected == {}


@pytest.mark.parametrize("fault", ["os._exit(139)", "{}['no such key']"])
def test_a_library_that_fails_in_every_worker(root, prepare, tmp_path, monkeypatch, fault):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        f"import av, os\nav.open = lambda *_, **__: {fault}"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")

    run = prepare(root, "--dataloader_num_workers 1", tensors=False)

    assert run.status == 1
    assert f"error: av {av.__version__}" in run.log
    assert "The installation is at fault" in run.log
    assert "Traceback" not in run.log


def test_a_decord_that_cannot_load_its_library(tmp_path, prepare, monkeypatch):
    decord = pytest.importorskip("decord")
    write_video(tmp_path / "data/a.mp4", cards(9))
    monkeypatch.setattr(decord, "VideoReader", fail_with(OSError("libdecord.so: cannot open")))

    run = prepare(tmp_path / "data", "--decoder decord", tensors=False)

    assert (run.status, f"error: decord {decord.__version__} cannot" in run.log) == (1, True)


def test_a_library_that_cannot_be_imported(root, tmp_path):
    (tmp_path / "av.py").write_text("raise ImportError('DLL load failed')")

    run = launch(0, root, tmp_path / "out", env=os.environ | {"PYTHONPATH": str(tmp_path)})

    assert run.status == 1
    assert run.log.startswith(f"error: av {av.__version__} cannot be imported (DLL load failed).")


def test_the_datasets_blame_no_file_either(root, monkeypatch):
    monkeypatch.setattr(av, "open", fail_with(TypeError("an unexpected keyword argument")))

    with pytest.raises(RunError, match="The installation is at fault"):
        len(BucketSampler(VideoDataset(root)))


def test_only_a_damaged_file_is_to_be_downloaded_again(tmp_path, prepare):
    write_video(tmp_path / "data/good.mp4", cards(9))
    os.truncate(write_video(tmp_path / "data/cut.mp4", cards(9)), 500)
    (tmp_path / "data/notes.mp4").write_text("These are my notes, under the wrong name.")

    run = prepare(tmp_path / "data", tensors=False)

    assert (run.status, run.rejected.keys()) == (0, {"cut.mp4", "notes.mp4"})
    advised = [line.split()[0] for line in run.log.splitlines() if "Download" in line]
    assert advised == ["cut.mp4:"]
