"""The subcommands of `ldct`. Each imports its own work when it runs, so that `--help` is instant."""
