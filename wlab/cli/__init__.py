"""The `wlab` command. Client commands import neither torch nor Textual, and `status` not even Rich."""
