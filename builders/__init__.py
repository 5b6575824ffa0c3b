"""Corpora, the row schema and the steps that turn them into a dataset."""
