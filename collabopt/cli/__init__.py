"""The `collabopt` command."""
