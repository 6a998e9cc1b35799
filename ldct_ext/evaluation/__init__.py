"""Metrics and comparisons against a reference."""
