"""Choosing the scales and the calibration, from the training data and from validation data."""
