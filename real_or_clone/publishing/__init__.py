"""Stages the files that `push_to_hub.py` uploads, and validates them first."""
