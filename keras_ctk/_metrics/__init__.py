"""Keras metrics of predicted distributions and of bounds."""
