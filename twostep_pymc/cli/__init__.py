"""The `twostep` command."""
