"""The runtime of a task: its context, budget, replay and optimiser loop."""
