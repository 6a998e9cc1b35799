"""The network, its sampler and its guard, as one module."""
