"""Training data: layouts, splits, dose simulation, the phantom and transforms."""
