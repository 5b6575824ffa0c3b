"""Validates an upload: it may have only the allowed names, and must contain no audio, token or local path.

The allowed names are also the only ones that a push replaces or removes.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import get_token
from PIL import Image
from safetensors import SafetensorError, safe_open

from airealnet.vad import VAD_FILE, VAD_LICENSE_FILE
from builders.corpora import RECIPES
from builders.recipe.lock_file import LOCK_NAME
from builders.schema import SPLITS

MODEL_CODE = r"\w+_airealnet\.py"
RECORDS = r"(config|preprocessor_config|training|calibration|evaluation(-[\w.+-]+)?)\.json|(loss|accuracy)\.png"
DOCUMENTS = r"README\.md|LICENSE|requirements\.txt"
VAD_FILES = f"{re.escape(VAD_FILE)}|{VAD_LICENSE_FILE}"
CHECKPOINT = rf"{DOCUMENTS}|{MODEL_CODE}|{RECORDS}|model\.safetensors|{VAD_FILES}"
ONNX_EXPORT = rf"LICENSE|{RECORDS}|graph\.json|model[\w.-]*\.onnx"

SPACE_PACKAGES = ("airealnet", "audio_airealnet", "builders", "real_or_clone", "real_or_clone_app")
SPACE_MODEL_DIRECTORY = "model"
DEFAULT_DETECTOR_PATH = "real_or_clone/default_detector"
# The only recording that is ever uploaded. It is synthesized with a public-domain voice.
EXAMPLE = "real_or_clone/example.opus"
SPACE_FILES = (
    DOCUMENTS,
    MODEL_CODE,
    r"app\.py|Dockerfile|\.dockerignore",
    r"lite/(LICENSE|\w+\.(py|md|toml))",
    rf"({'|'.join(SPACE_PACKAGES)})(/[\w.-]+)+\.(py|html|css|js|md|txt|toml)",
    f"airealnet/({VAD_FILES})",
    re.escape(EXAMPLE),
    rf"{DEFAULT_DETECTOR_PATH}/(LICENSE|\w+\.(json|onnx|safetensors))",
    f"{SPACE_MODEL_DIRECTORY}/({CHECKPOINT}|{ONNX_EXPORT})",
)

ALLOWED = {
    "model": CHECKPOINT,
    "dataset": rf"README\.md|({'|'.join(RECIPES)})/(({'|'.join(SPLITS)})\.parquet|{re.escape(LOCK_NAME)})",
    "space": "|".join(SPACE_FILES),
}

TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(hf_|api_org_|gh[pousr]_|github_pat_)[A-Za-z0-9]{20,}"
    r"|://[^/\s:@]+:[^/\s@]+@"  # a password in a URL
    r"|[?&](access_token|token|X-Amz-Signature)=[\w%-]{8,}"
)
_START = r"(?<![\w./\\~)\]}>*-])"
_WINDOWS = r"(?<!\w)[A-Za-z]:(\\+|/)\w"
# Records may contain no absolute path. Code and prose may contain routes and examples, such as /api/check.
ANY_PATH = re.compile(rf"{_START}~?/[\w.@-][^/\s]*/|^~?/\w|{_WINDOWS}|file:/|^\\\\\w")
PERSONAL_PATH = re.compile(
    rf"({_START}|file://)/(home|Users|root|tmp|mnt|media|Volumes|scratch|workspace|var/folders)/\w"
    r"|(?<!\w)[A-Za-z]:(\\+|/)Users"
)


def is_allowed_file(name: str, kind: str) -> bool:
    """Return whether the POSIX path `name` belongs in a repository of `kind`: model, dataset or space."""
    return bool(re.fullmatch(ALLOWED[kind], name))


def validate_upload(directory: Path, kind: str) -> list[str]:
    """Check every staged file.

    Args:
        directory: The staging directory.
        kind: The repository type: model, dataset or space.

    Returns:
        The files' relative POSIX paths, sorted.

    Raises:
        ValueError: If any file must not be published.
    """
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    problems = [f"{name} {problem}" for name in names if (problem := _find_problem(directory, name, kind))]
    if problems:
        raise ValueError(f"nothing was published: {'; '.join(problems)}")
    return names


def _find_problem(directory: Path, name: str, kind: str) -> str:
    path = directory / name
    if not is_allowed_file(name, kind):
        return f"is no part of a {kind}"
    if name == EXAMPLE:
        return ""
    read_strings = _read_onnx_strings if path.match("model*.onnx") else READERS.get(path.suffix)
    try:
        texts = list(dict.fromkeys(read_strings(path))) if read_strings else [_read_text(path)]
    except (ValueError, OSError, SafetensorError) as error:
        return f"can't be published: {error}".replace(str(path), name)
    user_token = get_token()
    if any(TOKEN.search(text) or (user_token and user_token in text) for text in texts):
        return "holds a token or password"
    for pattern in [ANY_PATH] if read_strings else [PERSONAL_PATH, _build_local_directory_pattern()]:
        for match in filter(None, map(pattern.search, texts)):
            return f"holds a local path, at {match.string[match.start() :][:60].splitlines()[0]!r}"
    return ""


def _build_local_directory_pattern() -> re.Pattern[str]:
    """Match the home and working directories, unless they are top-level ones such as /app."""
    directories = [re.escape(str(directory)) for directory in (Path.home(), Path.cwd()) if len(directory.parts) > 2]
    return re.compile(rf"{_START}({'|'.join(directories) or '(?!)'})\b")


def _read_text(path: Path) -> str:
    """Decode a text file strictly. Of a small packaged ONNX graph, return the strings between its weights."""
    return path.read_bytes().decode("utf-8", "replace" if path.suffix == ".onnx" else "strict")


def _iterate_strings(value: object) -> Iterator[str]:
    if isinstance(value, bytes):
        raise ValueError("it holds raw bytes, which may be audio")
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _iterate_strings(part)


def _read_json_strings(path: Path) -> Iterator[str]:
    return _iterate_strings(json.loads(path.read_bytes()))


def _read_png_strings(path: Path) -> Iterator[str]:
    with Image.open(path, formats=["PNG"]) as image:
        image.load()  # text may follow the pixels
        for key, value in image.info.items():
            yield from (str(key), value.decode("latin-1") if isinstance(value, bytes) else str(value))


def _read_safetensors_strings(path: Path) -> Iterator[str]:
    with safe_open(path, "numpy") as weights:
        return _iterate_strings([weights.metadata(), weights.keys()])


def _read_onnx_strings(path: Path) -> Iterator[str]:
    """Yield every string field of an exported model. Its weights would match the patterns by chance."""
    import onnx
    from google.protobuf.message import DecodeError, Message

    try:
        messages = [onnx.load(path, load_external_data=False)]
    except DecodeError as error:
        raise ValueError("it is not an ONNX model") from error
    while messages:
        for field, value in messages.pop().ListFields():
            for item in value if field.is_repeated else [value]:
                if isinstance(item, Message):
                    messages.append(item)
                elif isinstance(item, str):
                    yield item


def _read_parquet_strings(path: Path) -> Iterator[str]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as table:
        yield from (value.decode() for value in (table.schema_arrow.metadata or {}).values())
        for batch in table.iter_batches():
            yield from _iterate_strings(batch.to_pydict())


READERS = {
    ".json": _read_json_strings,
    ".png": _read_png_strings,
    ".safetensors": _read_safetensors_strings,
    ".parquet": _read_parquet_strings,
}
