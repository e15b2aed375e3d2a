"""Download into gpu_kit/ the wheels that gpu_check.sh needs on a Linux host with no network.

The host must have torch, transformers, accelerate, Pillow, cloudpickle, pytest and hypothesis.
Name as further arguments any of these that it lacks. Triton comes with torch, and is too large to
carry. It needs a C compiler and Python's headers on the host.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from environment import REPOSITORY, run

_KIT = REPOSITORY / "gpu_kit"
_LIMIT_MIB = 64
_DOWNLOAD = "-m pip download --quiet --no-deps --only-binary=:all:"
_PACKAGES = (
    "av diffusers importlib-metadata lazy-importer zipp ftfy wcwidth beautifulsoup4 soupsieve "
    "chardet filelock"
)
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))


def _locked(package: str) -> str:
    """Take the lowest locked version, which every Python has. pip would go by this one's."""
    pins = (REPOSITORY / "constraints.txt").read_text().split()
    return next((pin for pin in pins if pin.startswith(f"{package}==")), package)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE")
    parser.add_argument("--python", default="3.12", help="the host's (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="the host's (default: %(default)s)")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        run(
            sys.executable,
            *_DOWNLOAD.split(),
            *(f"--platform={platform}_{flags.machine}" for platform in _PLATFORMS),
            *(f"--python-version={flags.python}", "--dest", folder),
            *map(_locked, [*_PACKAGES.split(), *flags.packages]),
        )
        _KIT.mkdir(exist_ok=True)
        for old in _KIT.glob("*.whl"):  # two versions of one package would stop the installation
            old.unlink()
        for wheel in Path(folder).iterdir():
            shutil.move(wheel, _KIT)
    mebibytes = sum(wheel.stat().st_size for wheel in _KIT.glob("*.whl")) / 2**20
    print(
        f"{_KIT} holds {mebibytes:.1f} MiB. Copy it with the clone, and run scripts/gpu_check.sh."
    )
    if mebibytes > _LIMIT_MIB:
        sys.exit(f"error: that is over {_LIMIT_MIB} MiB. Name fewer packages.")


if __name__ == "__main__":
    main()
