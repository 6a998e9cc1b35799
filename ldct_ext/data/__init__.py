"""Training data: layouts, datalists, patients, pairs, splits and datasets."""
