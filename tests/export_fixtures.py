"""The export command as a user runs it, and caches to give it."""

import shutil
from functools import cache

import pytest

from latentprep.cli import export as export_command
from latentprep.console import show_messages
from tests.exports import encode, write_inputs
from tests.jobs import Run, words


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
        show_messages()
        capsys.readouterr()
        arguments = words([source.folder, "--format", format_name, "--to", to, *flags])
        try:
            status = export_command.main(arguments, "latentprep export")
        except SystemExit as exit_:
            status = exit_.code
        return Run(status, "".join(capsys.readouterr()), to)

    return run
