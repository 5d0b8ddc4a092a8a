"""The noise of a regression: its scale, how that varies, and its correlation."""
