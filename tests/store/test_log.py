"""A log answers as a plain list of its lines would, however its hashes collide."""

import errno
import json
import os
from pathlib import Path
from random import Random

import pytest

from latentprep.store import log
from latentprep.store.files import append_lines, json_lines
from latentprep.store.index import Index
from latentprep.store.staging import Staging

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


class StaleNode:
    """Like a client of NFS, it keeps a journal's size, and its absence until the folder is read."""

    def __init__(self):
        self._stat, self._scandir, self._known = os.stat, os.scandir, {}

    def stat(self, path, **options):
        if Path(path).suffix != ".jsonl":
            return self._stat(path, **options)
        if path not in self._known:
            self._known[path] = self._stat(path) if os.access(path, os.F_OK) else None
        if self._known[path] is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", path)
        return self._known[path]

    def scandir(self, folder):
        known = self._known.items()
        self._known = {path: it for path, it in known if it or Path(path).parent != Path(folder)}
        return self._scandir(folder)


def test_the_index_sees_what_another_node_has_staged(tmp_path, monkeypatch):
    node, index, staging = StaleNode(), Index(tmp_path), Staging(tmp_path, rank=1)
    staging.journal("memo.jsonl")([])  # its folder is there before any file is staged

    def keys_in_sight():
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", node.stat)
            patch.setattr(os, "scandir", node.scandir)
            index.refresh()
            return [key for key in ("first", "second") if key in index]

    assert keys_in_sight() == []
    staging.put("first", ".pt", b"1")
    assert keys_in_sight() == ["first"]
    staging.put("second", ".pt", b"2")
    assert keys_in_sight() == ["first", "second"]
    index.close()
