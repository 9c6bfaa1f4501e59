"""Compile the kernels of a few problems for the compute capability in argv, without a GPU.

It prints each kernel's name, shared memory bytes and spilled register bytes as JSON.
"""

import json
import re
import subprocess
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from helpers.gpu import create_rows
from helpers.problems import make_network
from lowlands.strategies.gpu import lanes, network_gradient

NETWORKS = [
    ((8, 8, 1), "tanh", "mse", torch.float32, True),
    ((3, 4, 3), "silu", "cross_entropy", torch.float32, True),
    ((11, 12, 8, 2), "relu", "poisson", torch.float32, False),
    ((8, 8, 1), "softsign", "huber", torch.float64, True),
]


class OfflineDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def main():
    compiled = {}
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        binary = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        compiled[binary.hash] = binary

    triton.runtime.driver.set_active(OfflineDriver())
    triton.JITFunction.run = compile_only
    lanes.get_torch_device = network_gradient.get_torch_device = lambda: "cpu"
    for widths, activation, loss, dtype, is_dense in NETWORKS:
        network = make_network(widths, activation, loss)
        rows = create_rows(widths, loss, 1030)
        gradient = network_gradient.create_network_gradient(network, rows, dtype)
        gradient.is_capturable = False
        lanes.LanePool(gradient, 81, 2, 2, dtype, is_dense, 1)
    for binary in compiled.values():
        path = binary.metadata_group[f"{binary.name}.cubin"]
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        spilled = int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
        print(json.dumps([binary.name, binary.metadata.shared, spilled]))


main()
