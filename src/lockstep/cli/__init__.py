"""The `lockstep` command: one module for each subcommand, and the reading of flags and config files."""
