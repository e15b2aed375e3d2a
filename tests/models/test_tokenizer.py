"""Wan's tokenizer gives the ids of its own file, and only captions that were misread are redone."""

import json
import string

import pytest
import torch
import transformers
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from latentprep.models import tokenizer
from latentprep.models.request import ModelRequest
from latentprep.models.resolve import Resolver
from tests.support.commands import relative_error, write_lists
from tests.support.tiny_checkpoints import pipeline_of, save

SPECIAL = ["<pad>", "</s>", "<s>", "<unk>"]  # UMT5's order
CAPTIONS = ["a red fox", "a fox 🦊", "雪 fox", "a ~ fox", "a &#x1F98A;"]  # it lacks the fox and ~
IS_MISREAD = [False, True, False, True, True]


def write_umt5_tokenizer(folder, **model_fields):
    pieces = ["▁", "▁a", "▁fox", "雪", *string.ascii_letters, *string.digits, *"<>/&;#.,"]
    vocabulary = [(piece, 0.0) for piece in (*SPECIAL, *(f"<0x{n:02X}>" for n in range(256)))]
    own = Tokenizer(models.Unigram([*vocabulary, *((p, -5.0) for p in pieces)], 3, True))
    own.add_special_tokens(SPECIAL)
    own.normalizer = normalizers.Replace(Regex(" {2,}"), " ")
    own.pre_tokenizer = pre_tokenizers.Metaspace()
    own.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    for old in folder.iterdir():
        old.unlink()
    described = json.loads(own.to_str())
    described["model"] |= model_fields
    (folder / "tokenizer.json").write_text(json.dumps(described))
    names = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token"), SPECIAL, strict=True))
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, **names}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    folder = save("wan", tmp_path_factory.mktemp("wan"))
    write_umt5_tokenizer(folder / "tokenizer")
    return folder


@pytest.fixture
def encode(tmp_path, prepare):
    write_lists(tmp_path / "data", {f"{n}.mp4": caption for n, caption in enumerate(CAPTIONS)})
    return lambda model: prepare(tmp_path / "data", "--model_id", model, name="encode-text")


def test_embeddings_are_those_of_the_files_own_ids(wan, encode):
    run, own = encode(wan), Tokenizer.from_file(str(wan / "tokenizer/tokenizer.json"))

    assert "outside its vocabulary" not in run.log
    for row, caption in zip(run.rows, CAPTIONS, strict=True):
        with torch.no_grad():
            ids = torch.tensor([own.encode(prompt_clean(caption)).ids])
            expected = pipeline_of("wan").text_encoder(ids)[0][0]
        assert relative_error(run.load(row, "prompt_embed"), expected) < 1e-4


def test_an_upgrade_redoes_the_misread_captions_alone(wan, encode, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr(
            tokenizer.Tokenizer, "open", lambda *given: tokenizer.Tokenizer(*given[:2])
        )
        before = encode(wan).rows

    run = encode(wan)

    assert "3 encoded, 2 reused" in run.log
    assert [old != new for old, new in zip(before, run.rows, strict=True)] == IS_MISREAD


@pytest.mark.skipif(transformers.__version__ < "5", reason="only later versions rebuild it")
def test_a_caption_gets_a_new_key_exactly_if_transformers_5_gave_other_ids(wan):
    (encoder,) = Resolver(ModelRequest(model_id=str(wan))).model({}, pixels=False).text.encoders
    ours, named = (
        encoder.load_tokenizer(),
        transformers.T5Tokenizer.from_pretrained(wan / "tokenizer"),
    )

    @given(st.lists(st.sampled_from([*"a ,~雪🦊é\n\u200b", "fox", "</s>", "&amp;", "&#9;"])))
    def check(pieces):
        caption = "".join(pieces).strip()
        differs = ours((caption, False))[0] != named(prompt_clean(caption)).input_ids
        assert bool(encoder.corrections(caption, {})) == differs

    check()


def test_a_file_that_was_saved_with_the_fault_is_warned_of(encode, tmp_path):
    folder = save("wan", tmp_path / "saved again")
    write_umt5_tokenizer(folder / "tokenizer", unk_id=2, byte_fallback=False)

    assert "turns characters outside its vocabulary into <s>" in encode(folder).log


def test_a_rerun_tokenizes_nothing(wan, encode, monkeypatch):
    encode(wan)
    monkeypatch.delattr(tokenizer, "_own_and_rebuilt")

    assert "0 encoded, 5 reused" in encode(wan).log
