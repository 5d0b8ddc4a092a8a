"""The Gauss-Newton matrix G of one data set, and its approximations."""
