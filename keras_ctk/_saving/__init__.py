"""File formats and export."""
