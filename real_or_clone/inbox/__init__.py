"""Checking many recordings: directories, lists and archives in, a results table out."""
