"""Audio effects, and the registry through which the trainer, the evaluation and the audit apply them."""
