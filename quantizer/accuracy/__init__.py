"""Samples, metrics, calibration statistics, comparison and the budget search."""
