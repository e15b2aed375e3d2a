import sys

from latentprep.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
