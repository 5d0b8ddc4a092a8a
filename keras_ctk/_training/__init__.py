"""Keras models that train the user's model in another way."""
