"""Everything that knows about the files of an earlier release."""
