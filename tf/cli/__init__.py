"""The command line: one module per command, each turning flags into settings."""
