"""Layers."""

from keras_ctk._wrappers.connectivity_layer import Connectivity

__all__ = ["Connectivity"]
