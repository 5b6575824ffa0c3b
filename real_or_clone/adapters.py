"""PEFT adapter directories, which are merged into their base model when it is loaded."""

from pathlib import Path
from typing import TYPE_CHECKING

from real_or_clone.utils.files import read_json

if TYPE_CHECKING:
    from torch import nn

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"


def find_base_model(directory: Path) -> str | None:
    """Return the directory or Hub id of an adapter's base model, or None if `directory` is not an adapter.

    A relative path is resolved from the working directory, and then from each ancestor of `directory`.

    Raises:
        ValueError: If the adapter names no base model, or has no safetensors weights.
    """
    config = read_json(directory / ADAPTER_CONFIG_FILE)
    if not config:
        return None
    if not (base_model := config.get("base_model_name_or_path")):
        raise ValueError(f"{directory / ADAPTER_CONFIG_FILE} must name the base model in base_model_name_or_path")
    if not (directory / ADAPTER_WEIGHTS_FILE).is_file():
        raise ValueError(f"{directory} has no {ADAPTER_WEIGHTS_FILE}; adapters are read from safetensors only")
    if config.get("megatron_config"):
        raise ValueError(f"{directory / ADAPTER_CONFIG_FILE} sets megatron_config, which makes PEFT import a module")
    candidates = (parent / base_model for parent in (Path(), *directory.absolute().parents))
    return str(next((path for path in candidates if path.is_dir()), base_model))


def merge_adapter[Model: nn.Module](model: Model, directory: Path) -> Model:
    """Merge the adapter in `directory` into the weights of a transformers model, in place.

    Raises:
        ValueError: If the adapter does not fit the model.
    """
    from peft import PeftModel, get_peft_model_state_dict
    from safetensors import SafetensorError, safe_open

    try:
        peft_model = PeftModel.from_pretrained(model, str(directory), torch_device="cpu")
    except (RuntimeError, SafetensorError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise ValueError(f"the adapter {directory} does not fit its base model: {cause}") from error
    # PEFT ignores tensors that match no module, and only warns about missing ones.
    expected_names = set(get_peft_model_state_dict(peft_model, save_embedding_layers=False))
    with safe_open(directory / ADAPTER_WEIGHTS_FILE, "pt") as file:
        if mismatched_names := expected_names.symmetric_difference(file.keys()):
            raise ValueError(f"the adapter {directory} does not fit its base model at {min(mismatched_names)}")
    return peft_model.merge_and_unload().eval()
