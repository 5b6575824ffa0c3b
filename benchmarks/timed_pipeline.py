"""Runs one warmed-up pipeline or detector in its own process, and prints the seconds that each job takes."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def load_scoring_function(kind: str, model: str) -> Callable[[Any], object]:
    """Return a function of one path or of a list of paths."""
    if kind == "pipeline":
        from transformers import pipeline

        return pipeline("audio-classification", model=model, trust_remote_code=True)
    from real_or_clone import load_detector

    detector = load_detector(model)
    return lambda inputs: list(detector.check_many(inputs)) if isinstance(inputs, list) else detector.check(inputs)


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    score = load_scoring_function(request["kind"], request["model"])
    for inputs in (*request["warm_up"], request["warm_up"]):
        score(inputs)
    seconds = []
    for calls in request["jobs"]:
        start_s = time.perf_counter()
        for inputs in calls:
            score(inputs)
        seconds.append(time.perf_counter() - start_s)
    print(json.dumps(seconds))
