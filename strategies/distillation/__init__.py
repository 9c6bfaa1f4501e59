"""The workload of `compress`: candidate architectures, their scheduling, and student training."""
