"""Experiments submitted to a cluster through the Ray Jobs API."""

JOB_FILE = "lowlands-job.json"  # the job's specification, in its working directory
# Run the requirements check by path, since even `import lowlands` needs a package that may be
# missing.
JOB_COMMAND = (
    "python lowlands/cluster/requirements.py && exec python -m lowlands.cli.job_entrypoint"
)
JOB_RECORD_FILE = "receipt.json"
