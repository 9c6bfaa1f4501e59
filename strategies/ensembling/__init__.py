"""The workload of `fit`: candidate models, their schedule, and stacking."""
