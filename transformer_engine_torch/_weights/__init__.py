"""Weights that are stored in FP8."""
