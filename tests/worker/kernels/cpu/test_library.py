"""What the compiler makes for processors that the tests cannot run on, and how compiled code is kept."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton_worker.kernels.cpu import library, target
from baton_worker.kernels.cpu.disk import cached_bytes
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
def test_a_whole_tile_stays_in_registers(processor, instruction, count, spill):
    assembly = library.compile_bundle(Bundle(processor, "bfloat16"), "assembly").decode()
    loops = [loop for loop in innermost_loops(assembly) if loop.count(instruction) >= count]
    assert loops
    assert [loop for loop in loops if re.search(spill, loop)] == []


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "baton"


def test_a_file_is_made_once_however_many_ask(cache):
    makings = []

    def make():
        makings.append(time.sleep(0.05))
        return b"whole"

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: bytes(cached_bytes("things/one", make)), range(8))) == {b"whole"}
    assert len(makings) == 1


def test_a_failure_leaves_no_file(cache):
    def fail():
        raise RuntimeError("the compiler failed")

    with pytest.raises(RuntimeError, match="compiler"):
        cached_bytes("things/one", fail)
    assert list((cache / "things").iterdir()) == []


def test_files_long_unused_make_way_for_new_ones(cache):
    for name in ("used", "unused"):
        cached_bytes(f"things/{name}", lambda: b"content")
    for path in (cache / "things").iterdir():
        os.utime(path, (0, 0))
    cached_bytes("things/used", lambda: b"content")
    cached_bytes("things/new", lambda: b"content")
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


DAMAGE = {
    "cut off": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "altered": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
}


def damage_files(folder, damage):
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(DAMAGE[damage](whole))
    return path, whole


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_matrix_is_made_again(cache, damage):
    weight = torch.randn(512, 512)
    strips = Matrix.pack(weight, None).strips
    path, whole = damage_files(cache / "matrices", damage)
    assert torch.equal(Matrix.pack(weight, None).strips, strips)
    assert path.read_bytes() == whole


LOAD_KERNELS = [sys.executable, "-c", "from baton_worker.kernels.cpu import sampling; sampling.load()"]


@pytest.mark.slow
def test_damaged_kernels_are_compiled_again(cache):
    subprocess.run(LOAD_KERNELS, check=True)
    path, whole = damage_files(cache / "kernels", "cut off")
    subprocess.run(LOAD_KERNELS, check=True)
    assert path.stat().st_size == len(whole)


@pytest.mark.slow
def test_kernels_load_when_no_file_can_grow(cache):
    """To the program, a limit on the size of files is like a full disk."""
    subprocess.run(["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", *LOAD_KERNELS], check=True, capture_output=True)
    assert list((cache / "kernels").iterdir()) == []
