import os

import torch

# Triton reads this as it is imported, which diffusers does for it.
if os.environ.get("CHECKED_DEVICE") == "cpu" or not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
