"""Count the default detector's verdicts on real speech after resynthesis by a neural codec.

python -m benchmarks.neural_codec MANIFEST [--clips 60] [--codec kyutai/mimi] [--codebooks 32 8]

With Mimi, 32 codebooks are 4.4 kbit/s and 8 are 1.1 kbit/s.
"""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from airealnet.result import Result
from benchmarks.harness import VERDICTS, create_parser, print_header, print_row
from builders.generation import DEFAULT_CODEC
from builders.generation.run import generate_fakes
from builders.rows import load_rows
from builders.schema import REAL
from real_or_clone.models import load_detector


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--clips", type=int, default=60)
    parser.add_argument("--codec", default=DEFAULT_CODEC)
    parser.add_argument("--codebooks", type=int, nargs="+", default=[32, 8])
    arguments = parser.parse_args()
    test_rows = load_rows(arguments.data).query("split == 'test'")
    real_rows = test_rows[test_rows["label"] == REAL].sample(arguments.clips, random_state=0)
    with TemporaryDirectory() as directory:
        manifest = Path(directory, "real.csv")
        real_rows[["path"]].to_csv(manifest, index=False)
        rows = generate_fakes(
            manifest, Path(directory, "fakes"), codecs=[arguments.codec], codebooks=arguments.codebooks
        )
        detector = load_detector()
        print_header(["generator", *VERDICTS])
        for generator, paths in rows.groupby("generator")["path"]:
            results = detector.check_many(paths.tolist())
            counts = Counter(result.verdict for result in results if isinstance(result, Result))
            print_row(generator or "none", *(counts[verdict] for verdict in VERDICTS))


if __name__ == "__main__":
    main()
