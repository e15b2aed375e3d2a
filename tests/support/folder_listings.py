"""List one folder through each reader that scans folders."""

import json

import pytest

from latentprep.sources.configs.recognise import list_config
from tests.sources.test_sources import listed

_CONFIGS = {
    "diffusion-pipe": "skip_empty_caption = false\n[[directory]]\npath = {}",
    "musubi": '[[datasets]]\ncaption_extension = ".txt"\nimage_directory = {}',
}
READERS = ["folders", "everydream", *_CONFIGS]


def read_with(reader, folder):
    """Return the items under their file names."""
    if reader == "folders":
        items = listed(folder)
    elif reader == "everydream":
        items = list_config(folder, None).items
    else:
        config = folder.with_suffix(".toml")
        config.write_text(_CONFIGS[reader].format(json.dumps(str(folder))))
        items = list_config(config, None).items
    return {item.name: item for item in items}


def skip_if_names_merged(folder, names):
    if {path.name for path in folder.iterdir()} != set(names):
        pytest.skip("this disk does not tell these names apart")
