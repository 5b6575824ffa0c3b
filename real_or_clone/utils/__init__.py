"""Files, directories, locks and logging. Nothing here imports another subpackage."""
