"""What the compiler makes for processors that the tests cannot run on, and how compiled code is kept."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from baton_worker.kernels.cpu import library, target
from baton_worker.kernels.cpu.disk import cached_file
from baton_worker.kernels.cpu.matrix import Matrix
from baton_worker.kernels.cpu.target import Bundle, Target

ZEN_4 = Target(
    triple="x86_64-unknown-linux-gnu", cpu="znver4", features="+sse2,+avx512f,+avx512bf16", wide=True, pairs=True
)
APPLE = Target(triple="arm64-apple-darwin", cpu="apple-m1", features="+neon", wide=False, pairs=False)


def innermost_loops(assembly):
    return [match[2] for match in re.finditer(r"^(\.?LBB\w+):(.*\n(?:[ \t;].*\n)*?)\t.*\s\1\n", assembly, re.MULTILINE)]


@pytest.mark.parametrize(
    ("processor", "instruction", "count", "spill"),
    [
        pytest.param(ZEN_4, "vdpbf16ps", 24, r"\(%rsp\).*zmm|zmm.*\(%rsp\)", id="zen 4"),
        pytest.param(APPLE, "fmla", 48, r"q\d+, \[sp", id="apple", marks=pytest.mark.slow),
    ],
)
def test_a_whole_tile_stays_in_registers(tmp_path, processor, instruction, count, spill):
    library.compile_bundle(Bundle(processor, "bfloat16"), tmp_path / "kernels.s")
    loops = [loop for loop in innermost_loops((tmp_path / "kernels.s").read_text()) if loop.count(instruction) >= count]
    assert loops
    assert [loop for loop in loops if re.search(spill, loop)] == []


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "baton"


def test_a_file_is_made_once_however_many_ask(cache):
    makings = []

    def make(path):
        makings.append(path.write_text("begun"))
        time.sleep(0.05)
        path.write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached_file("things/one", make).read_text(), range(8))) == {"whole"}
    assert len(makings) == 1


def test_a_failure_leaves_no_file(cache):
    def fail(path):
        path.write_text("begun")
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        cached_file("things/one", fail)
    assert list((cache / "things").iterdir()) == []


def test_files_long_unused_make_way_for_new_ones(cache):
    for name in ("used", "unused"):
        cached_file(f"things/{name}", Path.touch)
    for path in (cache / "things").iterdir():
        os.utime(path, (0, 0))
    cached_file("things/used", Path.touch)
    cached_file("things/new", Path.touch)
    assert {path.name for path in (cache / "things").iterdir()} == {"used", "new"}


def test_equal_weights_share_a_file_and_others_do_not(cache):
    weight = torch.randn(512, 512).bfloat16()
    first, second = Matrix.pack(weight, None), Matrix.pack(weight.float(), None)
    assert first.strips.untyped_storage().nbytes() == weight.nbytes
    assert torch.equal(first.strips, second.strips)
    assert len(list((cache / "matrices").iterdir())) == 1
    weight[300, 300] += 1
    assert not torch.equal(Matrix.pack(weight, None).strips, first.strips)
    assert len(list((cache / "matrices").iterdir())) == 2


def test_nothing_needs_a_cache_that_can_be_written(cache, caplog):
    weight = torch.randn(512, 512)
    cache.touch()  # a file where the folder should be stops root too
    strips = Matrix.pack(weight, None).strips
    engine = library._engine.__wrapped__(Bundle(target.host(), "sampling"))
    assert engine.get_function_address("run")
    assert "XDG_CACHE_HOME" in caplog.text
    cache.unlink()
    assert torch.equal(strips, Matrix.pack(weight, None).strips)
