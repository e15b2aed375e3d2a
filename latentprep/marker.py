"""The marks in our output that the readers of inputs must know too."""

import re
from pathlib import Path

INFO_FILE = "dataset_info.json"
GENERATOR = "latentprep"
# Stands for an empty caption in prompts.txt, whose readers drop blank lines. It is a zero-width
# space, which str.strip keeps and T5's tokenizer drops.
EMPTY_CAPTION_LINE = "\u200b"


def is_output_folder(folder: Path) -> bool:
    info = folder / INFO_FILE  # other tools write files of this name too
    mark = rf'"generator":\s*"{GENERATOR}"'.encode()
    return info.is_file() and bool(re.search(mark, info.read_bytes()))
