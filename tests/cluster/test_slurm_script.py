"""Tests of the example Slurm script, with a fake `srun`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from helpers.fakes import write_script
from helpers.problems import ROOT
from helpers.processes import wait_until


def test_the_slurm_script_lets_the_driver_save_before_the_time_limit(tmp_path):
    example = ROOT / "examples/cluster/slurm.sh"
    assert "#SBATCH --signal=B:USR1@" in example.read_text()
    write_script(tmp_path / "srun", 'while [ "$1" != -- ]; do shift; done; shift; "$@"; exit $?')
    trap_command = 'trap "sleep 0.2; touch saved; exit 143" TERM; touch began'
    write_script(tmp_path / "lowlands", f"{trap_command}; for _ in $(seq 200); do sleep 0.05; done")
    environment = os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.defpath}",
        "SLURMD_NODENAME": "127.0.0.1",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_CPUS_PER_TASK": "1",
    }
    with subprocess.Popen(["bash", example, "e.toml", "out"], cwd=tmp_path, env=environment) as job:
        wait_until((tmp_path / "began").exists, 10)
        job.send_signal(signal.SIGUSR1)
    assert job.returncode == 143
    assert (tmp_path / "saved").exists()
