"""Samples that are made up, for when the user has none."""
