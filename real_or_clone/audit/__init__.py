"""Finds leakage and shortcuts in a dataset, and irrelevant changes that move a model's scores."""
