import itertools

import pytest

from real_or_clone.batch import ResultCache, map_cached
from real_or_clone.utils.files import SOURCE_DIRECTORY, SOURCE_PATTERNS

VALUES = {"a": {"spans": [[0.1, 1e-300]], "by": "某\t公司\n\udcff"}, "b": 12345, "c": False}


def test_json_values_are_returned_only_in_their_namespace(tmp_path):
    for key, value in VALUES.items():
        ResultCache(tmp_path, ["model", 0.5]).add(key, value)
    assert {key: ResultCache(tmp_path, ["model", 0.5]).get(key) for key in VALUES} == VALUES
    assert ResultCache(tmp_path, ["model", 0.6]).get("a") is None


def test_truncated_or_corrupt_line_loses_only_its_own_value(tmp_path):
    cache = ResultCache(tmp_path, "model")
    for key in "acb":
        cache.add(key, VALUES[key])
    [path] = cache.directory.iterdir()
    path.write_bytes(path.read_bytes().replace(b"[[", b"\0\xff")[:-2])
    assert [ResultCache(tmp_path, "model").get(key) for key in "abc"] == [None, None, False]


@pytest.mark.parametrize("pattern", SOURCE_PATTERNS)
def test_every_source_pattern_matches_a_file(pattern):
    assert any(SOURCE_DIRECTORY.glob(pattern))


def test_map_cached_computes_each_key_once_and_retries_errors_in_the_next_run(tmp_path):
    items = ["a", "error", "a", "keyless", "error", "keyless", "b"]
    for expected_misses in (["a", "error", "keyless", "keyless", "b"], ["error", "keyless", "keyless"]):
        misses = []
        hits = []

        def compute(pending_items, misses=misses):
            misses.extend(pending_items)
            yield from map(str.upper, misses)

        pairs = map_cached(
            compute,
            items,
            lambda item: None if item == "keyless" else item,
            ResultCache(tmp_path, "model"),
            is_cacheable=lambda value: value != "ERROR",
            on_hit=hits.append,
        )
        assert list(pairs) == [(item, item.upper()) for item in items]
        assert misses == expected_misses
        assert sorted(hits + misses) == sorted(items)


def test_map_cached_is_lazy(tmp_path):
    pairs = map_cached(lambda items: map(str, items), itertools.count(), str, ResultCache(tmp_path, "model"))
    assert list(itertools.islice(pairs, 2)) == [(0, "0"), (1, "1")]
