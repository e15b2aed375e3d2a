"""A log answers as a plain list of its lines would, however its hashes collide."""

import json
from random import Random

import pytest

from latentprep.store import log
from latentprep.store.files import append_lines, json_lines

NAMES = [*map(str, range(30)), 'a "quoted" \\ name', "café", "\udcff"]


@pytest.mark.parametrize("mask", [2**32 - 1, 15, 0])
def test_against_a_list(tmp_path, monkeypatch, mask):
    monkeypatch.setattr(log, "_HASH_MASK", mask)
    rng, files = Random(0), [tmp_path / "log", tmp_path / "journal"]
    found = log.Log(files, ("key", "path"))
    for step in range(6):
        if step % 2:
            files[1].unlink()
        for file in files:
            new = ({"key": rng.choice([*NAMES, None]), "path": rng.choice(NAMES)} for _ in range(9))
            append_lines(file, json_lines(new))
        found.catch_up(files)
        lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]

        assert [found[number] for number in range(len(found))] == lines
        for name in NAMES:
            for field in ("key", "path"):
                newest = next((line for line in lines[::-1] if line[field] == name), None)
                assert found.newest(field, name) == newest
        named = {line["path"] for line in rng.sample(lines, 8)}
        others = [number for number, line in enumerate(lines) if line["path"] not in named]
        assert found.other_lines("path", named) == others
        found.close()
