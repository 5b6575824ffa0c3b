"""Reads tables in the formats that users save, and writes CSV files that are safe to open in a spreadsheet."""
