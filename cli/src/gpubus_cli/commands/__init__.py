"""The subcommands. Each is a function that takes one Settings struct."""
