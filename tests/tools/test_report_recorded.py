"""Finding a folder's model, sources and clips again."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from latentprep.core.errors import Rejected, UsageError
from latentprep.media.clips import read_clips
from latentprep.store.reader import FolderReader
from latentprep.tools.recorded import recorded_model, recorded_source
from tests.support.known_media import noise


def test_a_row_leads_back_to_its_pixels_until_the_source_changes(root, prepare):
    run = prepare(root, "--random_flip 1", tensors=False)
    folder = FolderReader.finished(run.folder)
    first, row, _ = folder.rows()

    ((_, pixels),) = read_clips(recorded_source(folder, row), [row.clip], "pyav", 1)

    assert np.array_equal(pixels, noise(1)[:, :, ::-1])
    (root / "0.mkv").replace(root / "1.mkv")
    with pytest.raises(Rejected, match=r"1\.mkv: has changed"):
        recorded_source(folder, row)
    with pytest.raises(Rejected, match=r"0\.mkv: no such file"):
        recorded_source(folder, first)
    with pytest.raises(UsageError, match="holds no latents"):
        recorded_model(folder)


def test_unchanged_weights_are_not_hashed_again(root, prepare, monkeypatch):
    run = prepare(root)
    monkeypatch.setattr("latentprep.models.checkpoint.hash_file", pytest.fail)

    assert recorded_model(FolderReader.finished(run.folder)).vae


def test_a_model_at_a_relative_path_gets_advice(root, prepare, own_checkpoint, monkeypatch):
    monkeypatch.chdir(own_checkpoint.parent)
    folder = FolderReader.finished(prepare(root, "--model_id ./model").folder)
    monkeypatch.chdir(root)

    with pytest.raises(UsageError, match="from the folder in which that job ran"):
        recorded_model(folder)


def test_other_weights_are_refused(root, prepare, own_checkpoint):
    run = prepare(root, "--use_tiling --model_id", own_checkpoint)
    folder = FolderReader.finished(run.folder)

    assert recorded_model(folder).vae.tiling
    file = own_checkpoint / "vae/diffusion_pytorch_model.safetensors"
    save_file({name: value + 1 for name, value in load_file(file).items()}, file)
    with pytest.raises(UsageError, match="its VAE is not the one"):
        recorded_model(folder)
