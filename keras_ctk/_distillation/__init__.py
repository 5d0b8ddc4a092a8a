"""A posterior's uncertainty from a small head on the network's own features."""
