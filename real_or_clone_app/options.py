"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Model = Annotated[str | None, typer.Option(help="A checkpoint directory or Hub id.  [default: built in]")]
Precision = Annotated[Literal["auto", "fp32"], typer.Option(help="fp32 disables int8 and bf16, for reference runs.")]
Device = Annotated[
    str | None, typer.Option(help="Where the model runs: cpu, cuda, cuda:1, mps.  [default: a GPU if one works]")
]
Data = Annotated[
    list[str], typer.Argument(help="A config name, NAME=DIRECTORY, a manifest, or a directory with real/ and clone/.")
]
Split = Annotated[
    str | None, typer.Option(help="train, validation, test or all.  [default: test, else validation, else all]")
]
FakeLabels = Annotated[
    list[str] | None,
    typer.Option(
        "--fake-label", metavar="LABEL", help="The label that means fake, as LABEL or MODEL=LABEL. Repeatable."
    ),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let an external model run its own code, or load pickles.")
]
Sounds = Annotated[
    Path | None,
    typer.Option(help="Recorded music, ambience and impulse responses: a manifest or a MUSAN-style directory."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the JSON record instead of tables.")]
Output = Annotated[Path | None, typer.Option(help="The directory for the results.  [default: named for the run]")]
