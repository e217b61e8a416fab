"""Settings that must precede collection."""

import os
import sys

import torch

# Triton reads this when it is imported, which PyG does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Keep gloo's sockets on this machine's loopback interface.
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

# They hold no doctests, and cannot be imported without the triton extra.
collect_ignore = ["src/fmpgnn/ops/triton"]
