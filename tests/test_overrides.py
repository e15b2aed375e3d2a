"""Checkpoints and overrides that would load without a word, and give wrong tensors."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import kl, pipeline_of, save, t5
from tests.jobs import relative_error


@pytest.mark.parametrize("as_file", [True, False])
def test_quantised_weights_are_refused(root, prepare, own_checkpoint, as_file):
    path = own_checkpoint / "text_encoder/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["encoder.block.0.layer.0.SelfAttention.q.scale_weight"] = torch.tensor(0.01)
    save_file(weights, path, metadata={"format": "pt"})

    run = prepare(root, "--model_id", own_checkpoint, ["--text_encoder1", path] if as_file else [])

    assert run.status == 1
    assert "is quantised" in run.log


def test_a_tokenizer_needs_its_vocabulary(root, prepare, own_checkpoint):
    for name in ("tokenizer.json", "spiece.model"):
        (own_checkpoint / "tokenizer" / name).unlink(missing_ok=True)

    run = prepare(root, "--model_id", own_checkpoint)

    assert run.status == 2
    assert "needs its vocabulary" in run.log


def test_a_related_architecture_is_refused(root, prepare, tmp_path):
    t5("UMT5EncoderModel")[1].save_pretrained(tmp_path / "umt5")

    run = prepare(root, "--text_encoder1", tmp_path / "umt5")

    assert run.status == 2
    assert "of the type umt5, where T5EncoderModel is needed" in run.log


def test_what_flux_cannot_be_sure_of_is_said(root, prepare, tmp_path):
    kl().save_pretrained(tmp_path / "vae")
    flags = ["--dry_run --frame_buckets 1 --model_id", save("flux", tmp_path / "flux")]

    plain = prepare(root, *flags).log
    overridden = prepare(root, *flags, "--max_sequence_length 256 --vae", tmp_path / "vae").log

    assert ("For schnell" in plain, "channels" in plain) == (True, False)
    assert "For schnell" not in overridden
    assert "The vae in use gives 4 channels" in overridden


def test_unmasked_wan_keeps_its_padding(root, prepare, tmp_path):
    flags = "--text_mask off --max_sequence_length 20 --model_id"
    run = prepare(root, flags, save("wan", tmp_path / "wan"), name="encode-text")

    wan = pipeline_of("wan")
    ids = wan.tokenizer("clip number 0", padding="max_length", max_length=20, return_tensors="pt")
    expected = wan.text_encoder(ids.input_ids)[0][0].detach()
    assert relative_error(run.load(run.rows[0], "prompt_embed"), expected) < 1e-4


def test_a_flag_left_out_of_a_refresh_is_named(root, prepare):
    prepare(root, "--id_token TOK")

    assert "--id_token was 'TOK' for this folder's text" in prepare(root, name="encode-text").log
    assert "warning" not in prepare(root, name="encode-text").log
