"""The parts of the trainer. `train_accelerate.py` puts them together."""
