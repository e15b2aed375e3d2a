import time

import psutil
import pytest

from latentprep.core.errors import Rejected
from latentprep.engine.decode_pool import WorkerPool


def square_twice(number):
    yield number**2
    if number == 2:
        psutil.Process().kill()
    if number == 99:
        raise KeyError("a bug")
    yield -(number**2)


def workers():
    children = psutil.Process().children()
    return [
        c for c in children if c.status() == psutil.STATUS_ZOMBIE or "serve()" in str(c.cmdline())
    ]


def pool(tasks, num_workers, capacity=2):
    return WorkerPool(
        square_twice,
        lambda: tasks.pop(0) if tasks else None,
        num_workers=num_workers,
        capacity=capacity,
        check=lambda: None,
    )


def test_a_dead_worker_costs_one_task_and_is_replaced():
    with pool([1, 2, 3], num_workers=1) as results:
        seen = [(task, r.reason.value if isinstance(r, Rejected) else r) for task, r in results]

    assert seen == [(1, 1), (1, -1), (2, 4), (2, "decoder_crashed"), (3, 9), (3, -9)]
    assert not workers()


def test_an_exception_in_a_worker_is_raised_with_its_task():
    with pytest.raises(RuntimeError, match=r"(?s)failed on 99.*a bug"), pool([99], 1) as results:
        list(results)
    assert not workers()


def test_workers_claim_little_ahead_of_the_reader():
    tasks = list(range(3, 53))
    with pool(tasks, num_workers=2) as results:
        next(results)
        time.sleep(1)  # time in which unbounded workers would claim everything
        assert len(tasks) >= 46
