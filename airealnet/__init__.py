"""The model: speech finding, the network, its runners, scoring and the pipeline. It travels with every checkpoint."""
