"""The wrapper models and layers: arguments in, distributions out."""
