"""Finding the GPU and its libraries. Importing this module loads neither PyTorch nor Triton."""

import importlib.util

from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.gpu.planning import is_interpreted

GPU_PACKAGES = {"torch": "PyTorch", "triton": "Triton"}
MIN_CAPABILITY = 8, 0  # the first with tensor cores for TF32 and float64


def get_gpu_unavailable_reason() -> str | None:
    """Return why this process cannot run device="cuda", or None if it can."""
    for package, name in GPU_PACKAGES.items():
        if not importlib.util.find_spec(package):
            return (
                f'device="cuda" needs {name}, which is not installed; install Lowlands with '
                f"the extra gpu, or run: pip install {' '.join(GPU_PACKAGES)}"
            )
    if is_interpreted():
        return None
    import torch

    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        return (
            f'device="cuda" needs a GPU, and PyTorch {torch.__version__} here {cause}; '
            'use a machine with one, or start a search with device="cpu"'
        )
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < MIN_CAPABILITY:
        return (
            f'device="cuda" needs a GPU of compute capability 8.0 or higher, and the '
            f'{torch.cuda.get_device_name()} has {major}.{minor}; use device="cpu"'
        )
    return None


def check_gpu() -> None:
    """Raise LowlandsError unless this process can run device="cuda"."""
    if reason := get_gpu_unavailable_reason():
        raise LowlandsError(reason)


def count_gpus() -> int:
    """Return the number of GPUs that this process can use; the interpreter counts as one."""
    import torch

    return 1 if is_interpreted() else torch.cuda.device_count()


def get_torch_device() -> str:
    """Return the PyTorch device that the kernels' memory is on."""
    return "cpu" if is_interpreted() else "cuda"
