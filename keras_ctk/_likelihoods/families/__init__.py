"""One file for each likelihood."""
