"""External models: classifiers and speaker verifiers from the Hub or a directory, and Python functions."""
