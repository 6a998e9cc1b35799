"""Projection, noise texture, dose simulation and the phantom."""
