"""Metrics, comparisons, and the reports that show them."""
