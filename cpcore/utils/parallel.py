"""Map a function over independent keys, in local processes or on a dask cluster."""

import gc
import multiprocessing
import operator
import os
import pickle
import re
import signal
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from cpcore.utils.extras import import_optional

WORKER_IDLE_TIMEOUT = 10.0  # s; ends the workers of a parent process that was killed
# Shared libraries whose thread pools or device contexts do not survive a fork.
FORK_UNSAFE_PATTERN = re.compile(r"lib[gi]?omp|libcuda\.|jaxlib|tensorflow|onnxruntime|polars")

_worker_task: Callable[[Any], Any]  # Set in worker processes only.


def get_worker_count(limit: int) -> int:
    """Return the number of cores available to this process, clipped to [1, `limit`]."""
    if limit <= 1:
        return 1
    import loky

    return min(loky.cpu_count(), limit)


def map_on_processes[Key, Result](
    function: Callable[[Any, Key], Result],
    shared_input: Any,
    keys: Sequence[Key],
    workers: int | None,
    warm_up: Callable[[], object] | None = None,
) -> Iterator[tuple[Key, Result]]:
    """Yield `(key, function(shared_input, key))` for each key, in order of completion.

    `workers` is the maximum number of processes; None is one per core, and 1 is this process.
    Each call starts its own workers, so all keys see the current state of the user's modules.
    `warm_up` is called once before they start, so that they inherit what it compiles or loads.
    """
    task = partial(function, shared_input)
    worker_count = min(workers, len(keys)) if workers else get_worker_count(len(keys))
    if worker_count <= 1 or multiprocessing.current_process().daemon:  # A daemon has no children.
        yield from ((key, task(key)) for key in keys)
        return

    import loky

    if warm_up is not None:
        warm_up()
    is_forked = _can_fork()
    executor = loky.ProcessPoolExecutor(
        worker_count,
        timeout=WORKER_IDLE_TIMEOUT,
        context=multiprocessing.get_context("fork") if is_forked else None,
        initializer=_initialize_worker,
        initargs=(task if is_forked else _serialize_by_value(task),),
    )
    futures = {}
    try:
        with warnings.catch_warnings():  # Workers use none of this process's Python threads.
            warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning)
            for key in keys:
                futures[executor.submit(_run_worker_task, key)] = key
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    finally:
        executor.shutdown(kill_workers=bool(futures))


def map_on_cluster[Key, Result](
    function: Callable[[Any, Key], Result], shared_input: Any, keys: Sequence[Key], client: Any
) -> Iterator[tuple[Key, Result]]:
    """Like `map_on_processes`, on a `dask.distributed` client. Tasks of a lost worker are rerun."""
    distributed = import_optional("distributed", "dask")
    serialized_task = _serialize_by_value(partial(function, shared_input))
    # A task result, unlike scattered data, is recomputed when the workers that hold it are lost.
    task = client.submit(pickle.loads, serialized_task, pure=False)
    futures = {client.submit(operator.call, task, key, pure=False): key for key in keys}
    try:
        for future in distributed.as_completed(futures):
            yield futures[future], future.result()
    finally:
        client.cancel([task, *futures])


def _can_fork() -> bool:
    """Return whether forking is safe. It needs no imports and keeps all module state."""
    if sys.platform != "linux":
        return False
    return not FORK_UNSAFE_PATTERN.search(Path("/proc/self/maps").read_text(errors="replace"))


def _serialize_by_value(value: Any) -> bytes:
    """Pickle `value` with the current code and globals of the user's modules, not their names."""
    import cloudpickle

    library_paths = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            path = str(getattr(module, "__dict__", {}).get("__file__"))
            is_library = path.startswith(library_paths) or re.search("(site|dist)-packages", path)
            is_source = path.endswith(".py") and module.__name__ == name
            if is_source and not is_library and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)


def _initialize_worker(task: Callable[[Any], Any] | bytes) -> None:
    global _worker_task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    _worker_task = pickle.loads(task) if isinstance(task, bytes) else task
    gc.freeze()  # A full collection would copy every memory page shared with the parent.


def _run_worker_task(key: Any) -> Any:
    return _worker_task(key)
