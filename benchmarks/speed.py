"""Every speed figure of the detector, each beside its baseline in the same run. Run it on an idle machine.

python -m benchmarks.speed MANIFEST [--only throughput start-up ...] [--scale 0.1]
"""

import tempfile
from functools import cache
from pathlib import Path

import transformers

from benchmarks.agreement import measure_agreement
from benchmarks.harness import JoinedClips, create_parser
from benchmarks.inference import InferenceBenchmark
from benchmarks.scale import measure_long_recording, measure_many_files
from benchmarks.training import benchmark_training

PARTS = ("start-up", "throughput", "published", "agreement", "long", "many", "training")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1.0, help="The fraction of the usual amount of audio.")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        speech = JoinedClips(arguments.data)
        get_benchmark = cache(lambda: InferenceBenchmark(speech, directory, arguments.scale))
        parts = {
            "start-up": lambda: get_benchmark().measure_start_up(),
            "throughput": lambda: get_benchmark().measure_default_throughput(),
            "published": lambda: get_benchmark().measure_published_throughput(),
            "agreement": lambda: measure_agreement(arguments.data, arguments.scale),
            "long": lambda: measure_long_recording(speech, directory, arguments.scale),
            "many": lambda: measure_many_files(speech, directory, arguments.scale),
            "training": lambda: benchmark_training(arguments.data, directory),
        }
        for name in arguments.only:
            parts[name]()


if __name__ == "__main__":
    main()
