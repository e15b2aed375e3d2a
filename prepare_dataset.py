"""Turn clips and captions into latents and embeddings. Run with python or torchrun; see --help."""

import sys

from latentprep.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]], prog="prepare_dataset.py"))
