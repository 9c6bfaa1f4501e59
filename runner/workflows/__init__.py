"""`fit`, `compress` and `connect`: build the experiment, run it and merge its results."""
