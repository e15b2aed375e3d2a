"""What to tell a user whose machine will be slower than it could be, or wrong."""

import logging
import os
import shutil
import subprocess
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_FAULTY_CUDNN = range(90800, 91500)  # for conv3d in half precision


def explain_cpu() -> None:
    """Call this when --device auto has found no CUDA."""
    if _has_nvidia_gpu():
        logger.warning("This machine has an NVIDIA GPU, but the CPU is used. %s", _why_no_cuda())
    for name, backend in (("mps", torch.backends.mps), ("xpu", torch.xpu)):
        if backend.is_available():
            logger.info("The CPU is used. To try this machine's GPU, add --device %s.", name)


def warn_of_conv3d() -> None:
    """Call this before video goes through a VAE in half precision on CUDA."""
    if torch.version.hip:  # which has MIOpen in place of cuDNN
        return
    try:
        cudnn, release = torch.backends.cudnn.version() or 0, torch.__version__.partition("+")[0]
    except RuntimeError as error:  # another cuDNN comes first on the library path
        logger.warning("%s", error)
        return
    if cudnn in _FAULTY_CUDNN and torch.__version__ < "2.9":
        fault = "can give wrong results for"
    elif cudnn in _FAULTY_CUDNN or (release == "2.9.0" and cudnn >= _FAULTY_CUDNN.start):
        fault = "can be slow and need much memory for"  # torch avoids cuDNN there
    else:
        return
    logger.warning(
        "torch %s with cuDNN %d.%d %s 3D convolutions in half precision. Install torch 2.11 or "
        "later, or add --vae_dtype fp32.",
        *(release, cudnn // 10000, cudnn // 100 % 100, fault),
    )


def _why_no_cuda() -> str:
    if not torch.version.cuda:
        return (
            f"torch {torch.__version__} is built without CUDA. Install a CUDA build, as "
            "https://pytorch.org/get-started/locally shows."
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible} hides it. Unset that, or add --device cpu."
    return (
        f"Its driver is missing, out of this process's reach, or too old for CUDA "
        f"{torch.version.cuda}. Update it, or install a torch for the CUDA that nvidia-smi names."
    )


def _has_nvidia_gpu() -> bool:
    for device in _PCI_DEVICES.glob("*"):  # there even without a driver
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
            return True
    if not (program := shutil.which("nvidia-smi")):
        return False
    try:
        listed = subprocess.run([program, "-L"], capture_output=True, timeout=10, check=False)
    except (subprocess.TimeoutExpired, OSError):
        return True  # a driver that is installed and broken
    return listed.stdout.startswith(b"GPU")
