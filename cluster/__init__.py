"""The only package that imports Ray: the local head, the executor and the Jobs client."""
