"""Runs an encoder over a fixed set of views of each clip, and collects the head's input embeddings."""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from airealnet.network import AIRealNet, Head
from airealnet.precision import FastPath, Precision
from airealnet.runners import create_worker_pool
from audio_airealnet import AudioError
from real_or_clone.training.views import ViewGenerator, collate_views
from real_or_clone.utils.logging import logger

GPU_BATCH_VIEWS = 96
CPU_BLOCK_ROWS = 256
GPU_BLOCK_ROWS = 8192
STATISTICS_ROWS = 4096
MIN_DEVIATION_FRACTION = 0.1

type Inputs = tuple[Tensor, Tensor | None, Tensor]
type ExcerptRows = list[dict[str, Any]]


@dataclass(frozen=True)
class Features:
    """One row per excerpt.

    Attributes:
        embeddings: The output of `Head.embed` in float16, on the GPU if it fits and otherwise memory-mapped.
        metadata: The columns of `View.describe_excerpts`, and `is_clone`.
    """

    embeddings: Tensor
    metadata: pd.DataFrame


def iterate_blocks(rows: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Yield consecutive slices of `rows`, with their values as float32 on `device`."""
    block_rows = CPU_BLOCK_ROWS if device.type == "cpu" else GPU_BLOCK_ROWS
    for start in range(0, len(rows), block_rows):
        indices = slice(start, start + block_rows)
        yield indices, rows[indices].to(device).float()


def sample_rows(rows: Tensor, device: torch.device) -> Tensor:
    """Return evenly spaced rows, enough to estimate statistics, as float32 on `device`."""
    return rows[:: max(1, len(rows) // STATISTICS_ROWS) | 1].to(device).float()


def load_in_workers(dataset: Dataset, indices: Iterable[Any], worker_count: int, device: torch.device) -> Iterator[Any]:
    """Yield `dataset[index]` for each index, in order, computed by `worker_count` processes."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=indices,
        num_workers=worker_count,
        collate_fn=_return_item,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # The global generator is reserved for dropout.
    )
    return iter(loader)


def _return_item[Item](item: Item) -> Item:
    return item


class ViewBatches(Dataset):
    """Indexed by a sequence of (clip, view index) pairs. Unreadable clips are omitted."""

    def __init__(self, generator: ViewGenerator) -> None:
        self.generator = generator

    def __getitem__(self, requests: Sequence[tuple[int, int]]) -> tuple[Inputs | None, ExcerptRows]:
        views = []
        for clip, index in requests:
            try:
                views.append(self.generator.create_view(clip, index))
            except AudioError as error:
                if index == 0:
                    logger.warning(f"Skipped {self.generator.paths[clip]}: {error}")
        return collate_views(views) if views else None, [row for view in views for row in view.describe_excerpts()]


@dataclass(frozen=True)
class FeatureExtractor:
    """Each process computes a shard of the features and receives all of them through `work_directory`."""

    generator: ViewGenerator
    is_clone: np.ndarray
    precision: Precision
    work_directory: Path
    worker_count: int

    @torch.no_grad()
    def extract(
        self,
        network: AIRealNet,
        clips: Iterable[int],
        view_count: int,
        *,
        standardizes: bool = False,
        cache_directory: Path | None = None,
    ) -> Features:
        """Compute features.

        Args:
            network: The encoder and head.
            clips: The rows of the generator to use.
            view_count: The number of views per clip.
            standardizes: Whether to first set the head's standardization statistics from these features.
            cache_directory: Where a CPU stores each view's pooled features, under a hash of the encoder and its
                input. A GPU computes them faster than it would read them.

        Raises:
            ValueError: If no clip is readable.
        """
        state = PartialState()
        requests = [(int(clip), index) for clip in clips for index in range(view_count)]
        shard_size = -(-len(requests) // state.num_processes)
        local_requests = requests[state.process_index * shard_size :][:shard_size]
        self.work_directory.mkdir(parents=True, exist_ok=True)
        shard_path = self.work_directory / f"features-{state.process_index}.bin"
        local_rows: ExcerptRows = []
        with shard_path.open("wb") as shard:
            for pooled, rows in self._pool_views(network, local_requests, cache_directory):
                shard.write(pooled.numpy().data)
                local_rows += rows
        shards = gather_object([(shard_path, local_rows)])
        metadata = pd.DataFrame([row for _, rows in shards for row in rows])
        if metadata.empty:
            raise ValueError("none of the clips could be read")
        device = network.head.classifier.weight.device
        embeddings = self._allocate((len(metadata), network.pooled_width), device)
        start = 0
        for path, rows in filter(lambda shard: shard[1], shards):
            stored = np.memmap(path, np.float16, "c", shape=(len(rows), network.pooled_width))
            embeddings[start : start + len(rows)] = torch.from_numpy(stored)
            start += len(rows)
        state.wait_for_everyone()
        if standardizes:
            _set_statistics(network.head, sample_rows(embeddings, device))
        for indices, block in iterate_blocks(embeddings, device):
            embeddings[indices] = network.head.embed(block)
        return Features(embeddings, metadata.assign(is_clone=self.is_clone[metadata["clip"]]))

    def _allocate(self, shape: tuple[int, int], device: torch.device) -> Tensor:
        if device.type == "cuda" and 2 * shape[0] * shape[1] < torch.cuda.mem_get_info(device)[0] / 4:
            return torch.empty(shape, dtype=torch.float16, device=device)
        with tempfile.TemporaryFile(dir=self.work_directory) as file:
            return torch.from_numpy(np.memmap(file, np.float16, "w+", shape=shape))

    def _pool_views(
        self, network: AIRealNet, requests: list[tuple[int, int]], cache_directory: Path | None
    ) -> Iterator[tuple[Tensor, ExcerptRows]]:
        device = network.head.classifier.weight.device
        is_cpu = device.type == "cpu"
        encoder_hash = _hash_encoder(network, self.precision) if is_cpu and cache_directory else None
        fast_path = FastPath(network.eval(), self.precision)

        def pool(inputs: Inputs | None, rows: ExcerptRows) -> tuple[Tensor, ExcerptRows]:
            if inputs is None:
                return torch.empty(0), rows
            path = None
            if encoder_hash and cache_directory:
                digest = encoder_hash.copy()
                digest.update(inputs[0].numpy().tobytes() + inputs[2].numpy().tobytes())
                path = cache_directory / digest.hexdigest()[:2] / f"{digest.hexdigest()[2:26]}.npy"
                if path.exists():
                    return torch.from_numpy(np.load(path)), rows
            waveforms, lengths, fractions = move_inputs(inputs, device)
            with fast_path.activate():
                pooled = network.pool(waveforms, lengths, fractions)[fractions[..., 1] > 0].half().cpu()
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path = path.with_name(f".{uuid.uuid4().hex}.npy")  # Concurrent runs may share the cache.
                np.save(temporary_path, pooled.numpy())
                temporary_path.replace(path)
            return pooled, rows

        dataset = ViewBatches(self.generator)
        batches = list(batched(requests, 1 if is_cpu else GPU_BATCH_VIEWS, strict=False))
        is_quiet = None if PartialState().is_main_process else True
        threads = create_worker_pool(torch.get_num_threads() if is_cpu else 1)
        try:
            if is_cpu:
                outputs = threads.map(lambda batch: pool(*dataset[batch]), batches)
            else:
                outputs = (pool(*item) for item in load_in_workers(dataset, batches, self.worker_count, device))
            yield from tqdm(outputs, "features", len(batches), unit="batch", disable=is_quiet)
        finally:
            threads.shutdown(cancel_futures=True)


def move_inputs(inputs: Sequence[Tensor | None], device: torch.device) -> list[Any]:
    """Move the tensors among `inputs` to `device`."""
    return [None if tensor is None else tensor.to(device, non_blocking=True) for tensor in inputs]


def _hash_encoder(network: AIRealNet, precision: Precision) -> Any:
    options = [network.pooled_layers, network.pools_hidden, str(network.pooling), str(precision)]
    digest = hashlib.sha256(json.dumps(options).encode())
    for weight in network.encoder.state_dict().values():
        digest.update(weight.cpu().contiguous().numpy())
    return digest


def _set_statistics(head: Head, pooled: Tensor) -> None:
    if head.standardizes:
        deviation, mean = torch.std_mean(pooled, 0)
        head.mean.copy_(mean)
        head.deviation.copy_(deviation + MIN_DEVIATION_FRACTION * deviation.median() + 1e-8)
