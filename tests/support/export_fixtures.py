"""The export command as a user runs it, and caches to give it."""

import shutil
from functools import cache

import pytest

from tests.support.commands import Run, tool
from tests.support.export_caches import encode, write_inputs


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Each cache is made once, and is not to be changed."""

    @cache
    def make(case, flags=""):
        return encode(write_inputs(tmp_path_factory.mktemp("cache"), case), case, flags)

    return make


@pytest.fixture
def wan(shared_cache, tmp_path):
    """A cache to change, in `tmp_path`/out, with its inputs and model beside it."""
    shutil.copytree(shared_cache("wan").folder.parent, tmp_path, dirs_exist_ok=True)
    return Run(0, "", tmp_path / "out")


@pytest.fixture
def export(tmp_path, capsys):
    def run(source, format_name, *flags, to=tmp_path / "exported"):
        arguments = ["export", source.folder, "--format", format_name, "--to", to, *flags]
        try:
            return Run(*tool(capsys, *arguments), to)
        except SystemExit as exit_:
            return Run(exit_.code, "".join(capsys.readouterr()), to)

    return run
