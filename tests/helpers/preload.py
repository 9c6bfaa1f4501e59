"""Imported by the fork server, so that its children start with Lowlands and its kernels loaded.

Ray is not imported, because it reads its environment variables at import.
"""

import gc
import tempfile

import helpers.processes  # noqa: F401
import lowlands as ll
import lowlands.cli
from helpers.problems import make_friedman_problem

with tempfile.TemporaryDirectory() as directory:
    repr(ll.run(make_friedman_problem(), evaluations=100, workers=0, out=directory))
gc.freeze()
