"""Builds the Real or Clone dataset by its published recipe."""
