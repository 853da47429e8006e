"""Workers are separate processes, since a process cannot lock another of its own slots out."""

import multiprocessing

import pytest
import torch

from baton_worker.runner.device import cores
from tests.fleet import eventually


def stay_in_a_step(path, has_begun, may_end):
    with cores.SharedCores(path, 6).step():
        has_begun.set()
        may_end.wait()


def threads_in_a_step(shared):
    with shared.step():
        return torch.get_num_threads()


@pytest.fixture(autouse=True)
def keep_the_number_of_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def test_a_worker_has_all_cores_while_the_others_are_idle_and_its_share_while_they_step(tmp_path):
    path, forks = str(tmp_path / "cores"), multiprocessing.get_context("fork")
    shared, may_end, others = cores.SharedCores(path, 6), forks.Event(), []
    assert threads_in_a_step(shared) == 6
    try:
        for expected in (3, 2):
            others.append(forks.Process(target=stay_in_a_step, args=(path, has_begun := forks.Event(), may_end)))
            others[-1].start()
            assert has_begun.wait(120)
            assert threads_in_a_step(shared) == expected
    finally:
        may_end.set()
        for other in others:
            other.join()
    eventually(lambda: threads_in_a_step(shared) == 6)
