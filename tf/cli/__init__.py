"""The command line: its flags, and a function for each command."""
