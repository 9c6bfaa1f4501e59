"""Numerical code: strategies, local optimisers and objectives. Uses no Ray, file I/O or pandas."""

from pathlib import Path

# The hashes of task checkpoints and of the kernel cache start here, wherever their modules are.
SOURCE_DIRECTORY = Path(__file__).parent
