"""An external model's files. Its code and pickled weights are loaded only if the user trusts it."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from transformers import AutoConfig, AutoFeatureExtractor, AutoModel, FeatureExtractionMixin, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from real_or_clone.adapters import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, find_base_model, merge_adapter
from real_or_clone.records import CALIBRATION_FILE, CONFIG_FILE
from real_or_clone.utils.files import compute_file_sha256, read_json

SETTINGS_PATTERNS = ["*config.json", "*.py", CALIBRATION_FILE]
SAFETENSORS_PATTERNS = ["*.safetensors", "*.safetensors.index.json"]
PICKLE_PATTERNS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
# Used only for masking in training, and omitted from many checkpoints.
TRAINING_ONLY_WEIGHT = "masked_spec_embed"


class Repository:
    """A model directory or Hub repository. Only its settings are downloaded until `load_model` is called.

    Args:
        location: The model's directory or Hub id, or the directory of a PEFT adapter for it.
        trust_remote_code: Whether to run the model's own code and load pickled weights.

    Raises:
        FileNotFoundError: If there is no such model.
        ValueError: If it has code that is not trusted, or that imports a missing package.
    """

    def __init__(self, location: str, trust_remote_code: bool) -> None:
        base_model = find_base_model(Path(location).expanduser())
        self.adapter_directory = Path(location).expanduser() if base_model else None
        self.location = base_model or location
        self.is_trusted = trust_remote_code
        self.patterns = SETTINGS_PATTERNS
        self.directory = self._download([])
        if not (self.directory / CONFIG_FILE).is_file():
            raise FileNotFoundError(f"{self.location} is not a model: it has no {CONFIG_FILE}")
        self.custom_classes: dict[str, str] = read_json(self.directory / CONFIG_FILE).get("auto_map", {})
        if self.custom_classes and not trust_remote_code:
            raise ValueError(f"{self.location} comes with its own code; read it, then pass --trust-remote-code")
        with self.report_missing_imports():
            self.config = AutoConfig.from_pretrained(self.directory, trust_remote_code=trust_remote_code)

    @property
    def calibration_path(self) -> Path:
        """A base model's calibration does not apply to an adapter."""
        return (self.adapter_directory or self.directory) / CALIBRATION_FILE

    @contextmanager
    def report_missing_imports(self) -> Iterator[None]:
        """Turn an ImportError from the model's code into a ValueError that names the package."""
        try:
            yield
        except ImportError as error:
            # transformers lists the missing packages in its message instead of setting `name`.
            match = re.search(r"not found in your environment: (.+?)\. Run", str(error))
            if isinstance(error, ModuleNotFoundError) and error.name:
                problem = f"needs the Python package {error.name.partition('.')[0]}, which is not installed"
            elif match:
                problem = f"needs the Python package {match[1]}, which is not installed"
            else:
                problem = f"failed to import: {str(error).strip().partition('\n')[0]}"
            raise ValueError(f"the code of {self.location} {problem}") from error

    def load_model(self, auto_class: type[AutoModel], kind: str) -> PreTrainedModel:
        """Load the model in fp32 with `auto_class`, or with `AutoModel` if its own code registers only that.

        Raises:
            ValueError: If the weights are pickled and not trusted, or are not those of a trained `kind`.
        """
        has_safetensors = any(self._download(SAFETENSORS_PATTERNS).glob("*.safetensors"))
        if not has_safetensors and not self.is_trusted:
            raise ValueError(
                f"{self.location} has no safetensors weights, and pickled ones can run code when loaded; "
                "if you trust its authors, pass --trust-remote-code"
            )
        self.patterns = SETTINGS_PATTERNS + (SAFETENSORS_PATTERNS if has_safetensors else PICKLE_PATTERNS)
        self.directory = self._download(self.patterns)
        if "AutoModel" in self.custom_classes and auto_class.__name__ not in self.custom_classes:
            auto_class = AutoModel
        with self.report_missing_imports():
            model, loading_info = auto_class.from_pretrained(
                self.directory,
                use_safetensors=has_safetensors,
                trust_remote_code=self.is_trusted,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are rejected below, with a shorter message.
            )
        unloaded_names = [*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])]
        if self.adapter_directory:
            # An adapter on a bare encoder holds the classifier too.
            adapter_modules = read_json(self.adapter_directory / ADAPTER_CONFIG_FILE).get("modules_to_save") or []
            unloaded_names = [name for name in unloaded_names if set(name.split(".")).isdisjoint(adapter_modules)]
        if missing_names := [name for name in unloaded_names if TRAINING_ONLY_WEIGHT not in name]:
            raise ValueError(f"{self.location} is not a trained {kind}: its weights lack {min(missing_names)}")
        return merge_adapter(model, self.adapter_directory) if self.adapter_directory else model.eval()

    def load_extractor(self) -> FeatureExtractionMixin:
        """Load the feature extractor, also one that only `config.json` names, which AutoFeatureExtractor overlooks."""
        with self.report_missing_imports():
            if "AutoFeatureExtractor" not in self.custom_classes:
                return AutoFeatureExtractor.from_pretrained(self.directory, trust_remote_code=self.is_trusted)
            extractor_class = get_class_from_dynamic_module(self.custom_classes["AutoFeatureExtractor"], self.directory)
            has_config = (self.directory / "preprocessor_config.json").is_file()
            return extractor_class.from_pretrained(self.directory) if has_config else extractor_class()

    def list_files(self) -> list[Path]:
        """Return the files that the loaded model consists of."""
        paths = sorted({path for pattern in self.patterns for path in self.directory.glob(pattern)})
        if self.adapter_directory:
            names = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, CALIBRATION_FILE)
            paths += filter(Path.is_file, (self.adapter_directory / name for name in names))
        return paths

    def copy_to(self, directory: Path) -> None:
        """Copy the model, or only the adapter if there is one, with any license and card that are on disk."""
        source = self.adapter_directory or self.directory
        paths = {*self.list_files(), *source.glob("LICEN[CS]E*"), *source.glob("README.md")}
        for path in paths:
            if path.parent == source:
                shutil.copyfile(path, directory / path.name)

    def compute_digest(self, settings: object = "") -> str:
        """Hash `settings` and the model's files."""
        return hashlib.sha256(repr([settings, *map(compute_file_sha256, self.list_files())]).encode()).hexdigest()[:16]

    def _download(self, patterns: list[str]) -> Path:
        """Given a repository without safetensors, transformers would ask the Hub to convert it."""
        if (directory := Path(self.location).expanduser()).is_dir():
            return directory
        try:
            allow_patterns = SETTINGS_PATTERNS + patterns
            return Path(snapshot_download(self.location, allow_patterns=allow_patterns, ignore_patterns="*/*"))
        except (HFValidationError, HfHubHTTPError, EntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.location} is neither a directory nor a readable model on the Hub"
            ) from error
