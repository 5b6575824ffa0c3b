"""Long jobs over many files: a result cache that survives a killed run, sharding across processes, and progress."""

import hashlib
import itertools
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from real_or_clone.utils.files import hash_source_code

# A process that resumes with nothing left to compute waits at the barrier for the slowest one.
PROCESS_GROUP_TIMEOUT = timedelta(days=7)


class ResultCache:
    """JSON values by key, on disk. Each process appends to its own file and reads the files of all processes.

    Args:
        root: The directory that holds the caches of all namespaces.
        namespace: A JSON value with everything that determines the values, except the key and our source code.
    """

    def __init__(self, root: Path, namespace: object) -> None:
        self.directory = root / _hash_text(json.dumps([hash_source_code(), namespace]))
        self._path = self.directory / f"{uuid.uuid4().hex}.tsv"
        self._texts: dict[str, str] = {}  # Parsed values would take several times the memory.
        for path in self.directory.glob("*.tsv"):
            with path.open(encoding="ascii", errors="replace") as file:
                # A killed process may have left a partial last line.
                self._texts.update(line.partition("\t")[::2] for line in file if line.endswith("\n"))

    def get(self, key: str) -> Any:
        """Return the value of `key`, or None if it is absent or its line is corrupt."""
        try:
            return json.loads(self._texts.get(key, "null"))
        except ValueError:
            return None

    def add(self, key: str, value: object) -> None:
        """Store `value` under `key`, which must be ASCII without tabs or newlines."""
        self._texts[key] = json.dumps(value)
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="ascii") as file:
            file.write(f"{key}\t{self._texts[key]}\n")


def map_cached[Item](
    compute: Callable[[Iterator[Item]], Iterable[Any]],
    items: Iterable[Item],
    get_key: Callable[[Item], str | None],
    cache: ResultCache | None,
    *,
    is_cacheable: Callable[[Any], bool] = lambda _value: True,
    on_hit: Callable[[Item], object] = lambda _item: None,
) -> Iterator[tuple[Item, Any]]:
    """Pair each item with its value, lazily and in order, computing only the values that `cache` lacks.

    Args:
        compute: Takes an iterator of items and yields one JSON value for each. It may read ahead.
        items: The inputs.
        get_key: Gives the cache key of an item. Items with equal keys are computed once; an item without a key is
            always computed.
        cache: Where values are stored as they arrive, or None to compute every item.
        is_cacheable: False for a value, such as an error, that the next run must compute again.
        on_hit: Called as soon as an item is known not to need `compute`, so that it can release its resources.

    Returns:
        An iterator of `(item, value)`. A cacheable value is always returned as JSON decodes it, with lists for tuples.
    """
    started_keys: set[str] = set()
    transient_values: dict[str, Any] = {}

    def plan_item(item: Item) -> tuple[Item, str, bool]:
        if cache is None or not (key := get_key(item)):
            return item, "", True
        is_miss = key not in started_keys and cache.get(key) is None
        started_keys.add(key)
        if not is_miss:
            on_hit(item)
        return item, key, is_miss

    plans, read_ahead_plans = itertools.tee(map(plan_item, items))
    computed_values = iter(compute(item for item, _, is_miss in read_ahead_plans if is_miss))
    for item, key, is_miss in plans:
        if cache is None or not key:
            yield item, next(computed_values)
            continue
        if is_miss:
            if is_cacheable(value := next(computed_values)):
                cache.add(key, value)
            else:
                transient_values[key] = value
        yield item, transient_values[key] if key in transient_values else cache.get(key)


class Shards:
    """The processes that `accelerate launch` started, or this process alone.

    Only results are exchanged, on the CPU, so machines need no shared directory.
    """

    def __init__(self) -> None:
        self.index = 0
        self.count = 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import PartialState

            self._state = PartialState(cpu=True, timeout=PROCESS_GROUP_TIMEOUT)
            self.index = self._state.process_index
            self.count = self._state.num_processes

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the results."""
        return self.index == 0

    def select_device(self, requested: str | None) -> str | None:
        """Return this process's own GPU if `requested` is None or "cuda", and otherwise `requested`."""
        if self.count == 1 or requested not in (None, "cuda"):
            return requested
        import torch

        from airealnet.precision import fall_back_to_cpu

        if not torch.cuda.is_available():
            return requested
        device = torch.device("cuda", self._state.local_process_index % torch.cuda.device_count())
        return str(device if requested else fall_back_to_cpu(device))

    def map[Item, Value](
        self, function: Callable[[Sequence[Item]], Iterable[Value]], items: Sequence[Item], description: str | None
    ) -> Iterator[Value]:
        """Run `function` on this process's shard of `items`, and yield the values of all shards in order.

        Args:
            function: Takes items and yields one picklable value for each.
            items: The same in every process.
            description: The label of the progress bar, or None for no bar.

        Returns:
            An iterator, which is lazy if there is only one process. Every process must start it.
        """
        local_items = items[self.index :: self.count]
        values = function(local_items)
        if description and self.is_main:
            values = track_progress(values, len(local_items), description)
        if self.count == 1:
            yield from values
            return
        shards = self._gather(list(values))
        yield from (shards[index % self.count][index // self.count] for index in range(len(items)))

    def require_same(self, job: object) -> None:
        """Check that all processes pass an equal description of their inputs and models.

        Raises:
            ValueError: If `job` differs between processes.
        """
        if any(other != job for other in self._gather(job)):
            raise ValueError(
                "the machines differ in their files, models or precision; on mixed hardware pass --precision fp32"
            )

    def close(self) -> None:
        """Destroy the process group."""
        if self.count > 1:
            self._state.destroy_process_group()

    def _gather[Value](self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        from accelerate.utils import gather_object

        return gather_object([value])


def map_files(
    compute: Callable[[Iterator[str]], Iterable[Any]],
    paths: Sequence[str],
    cache: ResultCache | None,
    shards: Shards,
    description: str,
    *,
    get_key: Callable[[str], str] | None = None,
    is_cacheable: Callable[[Any], bool] = lambda _value: True,
) -> list[Any]:
    """Run `map_cached` over `paths` on all shards and return the values. `get_key` defaults to `compute_file_key`."""

    def map_shard(local_paths: Sequence[str]) -> Iterator[Any]:
        pairs = map_cached(compute, local_paths, get_key or compute_file_key, cache, is_cacheable=is_cacheable)
        return (value for _, value in pairs)

    return list(shards.map(map_shard, paths, description))


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    """Wrap `items` in a progress bar if standard error is a terminal."""
    from tqdm.auto import tqdm  # Checking a single file needs no progress bar.

    return tqdm(items, description, total, leave=False, disable=None)


def compute_file_key(path: str) -> str:
    """Return a cache key that changes whenever the file does, or "" if there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of 680,000 files would double the time)
    except OSError:
        return ""
    # `cp -p` and `tar` can preserve the size and mtime, but not the ctime.
    return _hash_text(f"{path!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def _hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
