"""Local optimisers, as compiled state machines that request the evaluations they need."""
