"""The Iowa gambling task."""
