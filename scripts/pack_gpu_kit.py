"""Download into gpu_kit/ the wheels that gpu_check.sh needs on a Linux host with no network.

The host must have torch, transformers, accelerate, Pillow, cloudpickle, pytest and hypothesis.
Name as further arguments any of these that it lacks.
"""

import argparse
import sys

from environment import REPOSITORY, run

_KIT = REPOSITORY / "gpu_kit"
_LIMIT_MIB = 64
_PACKAGES = (
    "av diffusers importlib-metadata lazy-importer zipp ftfy wcwidth beautifulsoup4 soupsieve"
)
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE")
    parser.add_argument("--python", default="3.12", help="the host's (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="the host's (default: %(default)s)")
    flags = parser.parse_args()

    for old in _KIT.glob("*.whl"):  # two versions of one package would stop the installation
        old.unlink()
    run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        *(f"--platform={platform}_{flags.machine}" for platform in _PLATFORMS),
        *(f"--python-version={flags.python}", "--constraint", REPOSITORY / "constraints.txt"),
        *("--dest", _KIT, *_PACKAGES.split(), *flags.packages),
    )
    mebibytes = sum(wheel.stat().st_size for wheel in _KIT.glob("*.whl")) / 2**20
    print(
        f"{_KIT} holds {mebibytes:.1f} MiB. Copy it with the clone, and run scripts/gpu_check.sh."
    )
    if mebibytes > _LIMIT_MIB:
        sys.exit(f"error: that is over {_LIMIT_MIB} MiB. Name fewer packages.")


if __name__ == "__main__":
    main()
