"""Phantom and lesion tests."""
