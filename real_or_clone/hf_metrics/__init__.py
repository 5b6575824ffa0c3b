"""The metrics as modules of Hugging Face's `evaluate`, which loads each from a script of its own."""

from pathlib import Path

METRIC_NAMES = ("eer", "min_dcf", "act_dcf", "cllr", "a_dcf", "t_dcf", "t_eer")


def metric_path(name: str) -> str:
    """Locate a metric's script.

    Args:
        name: One of `METRIC_NAMES`.

    Returns:
        The path to pass to `evaluate.load`.

    Raises:
        ValueError: If there is no such metric.
    """
    if name not in METRIC_NAMES:
        raise ValueError(f"there is no metric {name!r}; choose from {', '.join(METRIC_NAMES)}")
    return str(Path(__file__).with_name(f"{name}.py"))
