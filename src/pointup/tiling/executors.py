"""Executors for the tasks of chunks and tiles: a local thread pool, or a Dask cluster."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pointup.errors import MissingExtraError, PointupError

if TYPE_CHECKING:
    from distributed import Client

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 120  # for the first worker to join the scheduler
MAX_PENDING_TASKS_PER_THREAD = 3  # bounds the memory of results that wait for an earlier one

_thread_state = threading.local()


class Executor(Protocol):
    @property
    def is_local(self) -> bool: ...

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """Yield the picklable `function` of each item, in order. Closing the generator cancels the rest."""

    def get_task_threads(self, task_count: int) -> int:
        """Return the number of threads that each of `task_count` tasks may use."""


class ThreadExecutor(NamedTuple):
    threads: int
    is_local: bool = True

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        if self.threads == 1:
            yield from map(function, items)
            return
        cancellation = threading.Event()
        pool = ThreadPoolExecutor(
            self.threads, initializer=setattr, initargs=(_thread_state, "cancellation", cancellation)
        )
        try:
            yield from _map_in_order(lambda item: pool.submit(function, item), items, self.threads)
        finally:
            cancellation.set()
            pool.shutdown(cancel_futures=True)

    def get_task_threads(self, task_count: int) -> int:
        return max(self.threads // max(task_count, 1), 1)


class DaskExecutor(NamedTuple):
    """Runs each task on one worker thread. The scheduler reassigns the tasks of a worker that dies."""

    client: "Client"
    address: str
    is_local: bool = False

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        from distributed import KilledWorker
        from distributed.client import ClosedClientError
        from distributed.comm.core import CommClosedError

        def submit(item: Item) -> Any:
            return self.client.submit(partial(function, item), pure=False)

        try:
            yield from _map_in_order(submit, items, max(sum(self.client.nthreads().values()), 1))
        except KilledWorker as error:
            raise PointupError(
                f"{self.address}: several workers died on the same task; increase the memory per worker"
            ) from error
        except (CancelledError, ClosedClientError, CommClosedError) as error:
            raise PointupError(
                f"{self.address}: lost the connection to the scheduler; the same command resumes the run"
            ) from error

    def get_task_threads(self, task_count: int) -> int:
        return 1


def raise_if_cancelled() -> None:
    """End a long task early if its ThreadExecutor no longer needs the result."""
    if (cancellation := getattr(_thread_state, "cancellation", None)) and cancellation.is_set():
        raise CancelledError


def _map_in_order[Item](submit: Callable[[Item], Any], items: Iterable[Item], threads: int) -> Iterator[Any]:
    futures = map(submit, items)
    pending = deque(islice(futures, MAX_PENDING_TASKS_PER_THREAD * threads))
    try:
        while pending:
            result = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield result
    finally:
        pending.clear()  # Dask cancels a task when its future is deleted


@contextmanager
def open_executor(scheduler: str | None, threads: int) -> Iterator[Executor]:
    """Connect to the Dask scheduler at the address `scheduler` or, if that is None, use local `threads`."""
    if scheduler is None:
        yield ThreadExecutor(threads)
        return
    try:
        import distributed
    except ImportError as error:
        raise MissingExtraError("a scheduler", "cluster") from error
    if not scheduler:  # Dask would start a local cluster
        raise PointupError("scheduler must be an address, got an empty string")
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PointupError(f"{scheduler}: cannot connect to a Dask scheduler ({error})") from error
    with client:
        try:
            client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise PointupError(
                f"{scheduler}: the scheduler has no workers after {WORKER_TIMEOUT_SECONDS} s"
            ) from error
        yield DaskExecutor(client, scheduler)
