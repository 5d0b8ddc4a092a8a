"""Keras callbacks that log sharpness and bounds during training."""
