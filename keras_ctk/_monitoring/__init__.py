"""Following a deployed model through a stream of inputs and late labels."""
