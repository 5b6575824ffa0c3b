"""The package logger. As in the Hugging Face libraries, it writes to standard error by default."""

import logging

logger = logging.getLogger("real_or_clone")
logger.addHandler(logging.StreamHandler())
logger.setLevel(logging.INFO)
logger.propagate = False
