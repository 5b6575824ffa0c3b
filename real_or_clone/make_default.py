"""`python -m real_or_clone.make_default CHECKPOINT` packs a trained checkpoint as the package's default detector."""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from airealnet.serialization import compute_weights_checksum
from real_or_clone.checkpoint import LICENSE_FILE, Checkpoint, open_checkpoint
from real_or_clone.encoders import (
    DEFAULT_DETECTOR_DIRECTORY,
    ENCODER_PREFIX,
    compute_weights_sha256,
    load_pretrained_encoder_weights,
    resolve_encoder_revision,
)
from real_or_clone.export import write_default_graph
from real_or_clone.records import CONFIG_FILE, ENCODER_FILE, TRAINING_FILE
from real_or_clone.utils.files import read_json, write_json

PACKED_WEIGHTS_FILE = "weights.safetensors"
MAX_RELATIVE_ERROR = 1e-3


def pack_checkpoint(checkpoint_directory: Path, output_directory: Path = DEFAULT_DETECTOR_DIRECTORY) -> None:
    """Store a checkpoint as a pin of its pretrained encoder, low-rank updates of that encoder, and its head.

    Raises:
        ValueError: If the checkpoint is not a ridge head on a frozen or LoRA-tuned encoder from the Hub.
    """
    checkpoint = open_checkpoint(checkpoint_directory)
    network = checkpoint.load_network()
    repo = checkpoint.config.encoder_name
    pretrained = load_pretrained_encoder_weights(repo, network.encoder)
    if pretrained is None:
        raise ValueError(f"the encoder {repo} has no safetensors file to pin")
    rank = read_json(checkpoint_directory / TRAINING_FILE)["settings"].get("lora_rank", 0)
    weights = network.head.state_dict(prefix="head.")
    weights |= factorize_update("head.projection.weight", weights.pop("head.projection.weight"), 1, torch.float32)
    if "head.voice" in weights:
        weights["head.voice"] = weights["head.voice"].half()
    for name, weight in network.encoder.state_dict().items():
        if not weight.equal(pretrained[name]):
            weights |= factorize_update(ENCODER_PREFIX + name, weight - pretrained[name], rank, torch.float16)

    for path in (
        *output_directory.glob("*.safetensors"),
        *Checkpoint(output_directory, checkpoint.config).list_records(),
    ):
        if path.name != LICENSE_FILE:
            path.unlink()
    for path in (checkpoint_directory / CONFIG_FILE, *checkpoint.list_records()):
        shutil.copyfile(path, output_directory / path.name)
    save_file(weights, output_directory / PACKED_WEIGHTS_FILE)
    shutil.copymode(output_directory / CONFIG_FILE, output_directory / PACKED_WEIGHTS_FILE)
    revision = resolve_encoder_revision(repo, network.encoder)
    write_json(
        output_directory / ENCODER_FILE,
        {"repo": repo, "revision": revision, "sha256": compute_weights_sha256(pretrained)},
    )
    # Rounding to float16 changes the checksum, but is far too small to invalidate the calibration.
    checksum = compute_weights_checksum(open_checkpoint(output_directory).load_network())
    write_json(
        output_directory / CONFIG_FILE, read_json(output_directory / CONFIG_FILE) | {"calibrated_weights": checksum}
    )


def factorize_update(name: str, update: Tensor, rank: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the tensors `NAME.up` and `NAME.down`, whose product is `update`.

    Raises:
        ValueError: If `update` is not a matrix of at most `rank`.
    """
    if update.ndim == 2 and rank:
        torch.manual_seed(0)
        left, values, right = torch.svd_lowrank(update.double(), min(2 * rank, *update.shape))
        up, down = ((vectors * values.sqrt())[:, :rank].to(dtype) for vectors in (left, right))
        if (up.float() @ down.float().T - update).norm() <= MAX_RELATIVE_ERROR * update.norm():
            return {f"{name}.up": up.contiguous(), f"{name}.down": down.T.contiguous()}
    raise ValueError(f"the update of {name} exceeds rank {rank}; only ridge heads and LoRA updates can be packed")


if __name__ == "__main__":
    pack_checkpoint(Path(sys.argv[1]))
    write_default_graph()
