import logging

import pytest

from baton_shared.errors import StartupError
from baton_worker.cache.capacity import core_quota, fit, host_memory
from baton_worker.cache.kinds import Attention
from baton_worker.settings import WorkerSettings

MIB = 2**20


def fitted(on_host=True, available=900, **settings):
    return fit(
        WorkerSettings(model="m", **settings),
        [Attention(block_size=64)],
        page_bytes=MIB,
        max_positions=8192,
        total_bytes=1000 * MIB,
        available_bytes=available * MIB,
        weight_bytes=100 * MIB,
        on_host=on_host,
    )


def test_a_cache_holds_one_sequence_of_its_stated_size():
    assert fitted(kv_cache_tokens=1024, max_model_len=1024) == (17, 1024)


def test_an_unset_length_is_fitted_to_the_cache_and_says_so(caplog):
    with caplog.at_level(logging.INFO):
        assert fitted(kv_cache_tokens=1024)[1] == 1024
    assert "1,024 tokens in" in caplog.text
    assert "--max-model-len" in caplog.text


def test_the_memory_fraction_covers_the_weights_and_is_divided_among_workers():
    assert fitted(memory_fraction=0.5)[0] == 400
    assert fitted(memory_fraction=0.5, device_sharers=2)[0] == 150
    assert fitted(memory_fraction=0.5, available=200)[0] == 200
    assert fitted(on_host=False)[0] == 800


def test_workers_on_a_host_together_leave_most_of_its_memory():
    assert 2 * fitted(device_sharers=2)[0] <= 900 / 2


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kv_cache_tokens": 1024, "max_model_len": 1025}, "--max-model-len 1025 does not fit"),
        ({"max_model_len": 8193}, "past the model's 8192"),
        ({"kv_cache_tokens": 10**6}, "--kv-cache-tokens"),
        ({"kv_cache_tokens": 64 * 600, "device_sharers": 2}, "--kv-cache-tokens"),
        ({"memory_fraction": 0.05}, "--memory-fraction"),
    ],
)
def test_what_does_not_fit_is_refused(settings, named):
    with pytest.raises(StartupError, match=named):
        fitted(**settings)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "cache 3000\nrss 1000\n"},
    ],
)
def test_a_containers_limit_is_the_hosts_memory(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert host_memory(tmp_path) == (5000, 4000)


def test_a_container_without_a_limit_has_all_of_the_host(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory(tmp_path)[0] > 2**28


@pytest.mark.parametrize(("limit", "cores"), [("250000 100000\n", 2.5), ("max 100000\n", float("inf"))])
def test_a_containers_quota_limits_its_cores(tmp_path, limit, cores):
    (tmp_path / "cpu.max").write_text(limit)
    assert core_quota(tmp_path) == cores
