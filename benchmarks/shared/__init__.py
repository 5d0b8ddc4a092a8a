"""The data, networks, timers and result files that benchmarks of several questions use."""
