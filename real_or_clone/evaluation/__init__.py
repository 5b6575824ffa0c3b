"""Scores labelled clips with any detector, and reports the metrics with their confidence intervals."""
