"""Load pip's cuDNN when Python starts, so that PyTorch takes it instead of the system's.

The Transformer Engine fork installs this module only where the system's cuDNN is too old for it,
as in NVIDIA's containers before 25.08. A process can hold only one cuDNN, and the first one wins.
Only cuDNN's small front library is loaded here, which does not touch the GPU.
"""

import ctypes
import os

_CUDNN = os.path.join(os.path.dirname(__file__), "nvidia/cudnn/lib/libcudnn.so.9")

if os.path.exists(_CUDNN):
    ctypes.CDLL(_CUDNN)
