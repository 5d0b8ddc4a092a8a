"""Elastic Weight Consolidation as a Keras model."""
