"""Export of a model as a C source file."""
