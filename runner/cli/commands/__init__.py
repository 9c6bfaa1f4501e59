"""The subcommands of the CLI, with one module for each group."""
