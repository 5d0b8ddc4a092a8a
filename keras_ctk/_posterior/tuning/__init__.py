"""Tuning the scales and the calibration on validation data."""
