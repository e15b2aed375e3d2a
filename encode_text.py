"""Encode captions alone. Run with python or torchrun; see --help."""

import sys

from latentprep.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["encode-text", *sys.argv[1:]], prog="encode_text.py"))
