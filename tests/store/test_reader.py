"""FolderReader's tensors, from folders whose values are known."""

import hashlib
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from latentprep.plan.kinds import IMAGE_LATENT, PROMPT_EMBED, VIDEO_LATENT
from latentprep.store.checked import BadFile
from latentprep.store.reader import FolderReader
from tests.support.handwritten_folders import CLIP, STILL, write_cache


def opened(root, shape=CLIP, **latents):
    folder = FolderReader.finished(write_cache(root, [shape], **latents))
    (row,) = folder.rows()
    return folder, row, root / row.path(VIDEO_LATENT)


def sha256_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_latent_is_diffusers_sample_shifted_and_scaled(tmp_path):
    folder, row, path = opened(tmp_path)
    moments = torch.randn(4, 3, 2, 2) * 20  # some log-variances are out of range
    torch.save(moments, path)
    raw = DiagonalGaussianDistribution(moments[None]).sample(torch.Generator().manual_seed(1))[0]

    latent = folder.latent(row, VIDEO_LATENT, torch.Generator().manual_seed(1))

    assert torch.equal(latent, torch.stack([(raw[0] - 1) * 2, (raw[1] + 1) * 4]))
    assert torch.equal(folder.latent(row, VIDEO_LATENT, scaled=False), moments[:2])


def test_a_first_frame_follows_the_rules_in_dataset_info(tmp_path):
    folder, row, _ = opened(tmp_path, STILL, samples_first_frame=False, invert_scale_latents=True)
    row = replace(row, files={(IMAGE_LATENT, ""): row.path(VIDEO_LATENT)})

    latent = folder.latent(row, IMAGE_LATENT, torch.Generator())

    assert latent.flatten(1).tolist() == [[(3 - 1) / 2] * 4, [(3 + 1) / 4] * 4]


def test_padding_is_restored_for_a_row_and_for_the_empty_caption(tmp_path):
    folder, row, _ = opened(tmp_path)
    assert folder.load(row, PROMPT_EMBED)[:, 0].tolist() == [1, 1, 1, 0]
    assert folder.load(row, PROMPT_EMBED, padded=False)[:, 0].tolist() == [1, 1, 1]
    assert folder.load(None, PROMPT_EMBED)[:, 0].tolist() == [-1, 0, 0, 0]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (torch.ones(4, 2, 2, 2), "has the shape [4, 2, 2, 2], and its row needs [4, 3, 2, 2]"),
        (torch.ones(4, 3, 2, 2).half(), "is float16, and dataset_info.json says float32"),
        (torch.ones(4, 3, 2, 2) / 0, "holds a NaN or an infinity"),
        ({"a": torch.ones(1)}, "holds something else than its tensors"),
        (json.JSONDecoder, "cannot be loaded (UnpicklingError)"),
    ],
)
def test_verify_names_what_is_wrong_with_a_whole_file(tmp_path, value, problem):
    folder, row, path = opened(tmp_path, dtype="float32")
    folder.verify(row, VIDEO_LATENT, "", sha256_of(path))
    torch.save(value, path)

    with pytest.raises(BadFile) as caught:
        folder.verify(row, VIDEO_LATENT, "", sha256_of(path))

    assert (caught.value.path, caught.value.problem) == (path, problem)


@pytest.mark.parametrize("has_record", [False, True])
def test_a_changed_value_fails_the_checksum(tmp_path, has_record):
    folder, row, path = opened(tmp_path)
    sha256 = sha256_of(path) if has_record else None
    three, four = (torch.tensor(value).numpy().tobytes() for value in (3.0, 4.0))
    path.write_bytes(path.read_bytes().replace(three, four, 1))
    assert torch.load(path, weights_only=True).max() == 4  # torch does not notice

    with pytest.raises(BadFile, match="fails its checksum"):
        folder.load(row, VIDEO_LATENT, sha256=sha256)


def test_no_changed_byte_gives_a_wrong_tensor(tmp_path):
    folder, row, path = opened(tmp_path)
    tensor = torch.arange(48.0).view(4, 3, 2, 2).bfloat16()
    torch.save(tensor, path)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        with path.open("r+b") as file:
            file.write(whole[:place] + bytes([whole[place] ^ 0x10]))
        try:
            assert torch.equal(folder.load(row, VIDEO_LATENT), tensor), place
        except BadFile:
            refused += 1
    assert refused > tensor.nbytes


def test_a_missing_file_is_named_even_across_processes(tmp_path):
    folder, row, path = opened(tmp_path)
    path.unlink()

    with pytest.raises(FileNotFoundError) as caught:
        folder.load(row, VIDEO_LATENT)

    assert str(pickle.loads(pickle.dumps(caught.value))).startswith(f"{path}: is missing. Run")


def test_rows_are_read_without_torch():
    code = "import sys, latentprep.store.reader; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
