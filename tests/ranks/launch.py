"""Real processes on loopback, set up as torchrun would. Unlike torchrun, this leaves the others alone if one dies."""

import multiprocessing
import os
import pickle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

multiprocessing.set_forkserver_preload(["fuselane.llm", "fuselane.cli", "tests.ranks.jobs"])  # torch is imported once


class Outcome(NamedTuple):
    result: Any
    code: int
    out: str
    err: str


def launch(count, job, *arguments, start="forkserver", **options):
    """Each rank's outcome of `job(*arguments, **options)`."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with TemporaryDirectory() as folder:
        places = [Path(folder, str(rank)) for rank in range(count)]
        processes = [
            multiprocessing.get_context(start).Process(
                target=_run, args=(_environment(rank, count, store.port), place, job, arguments, options)
            )
            for rank, place in enumerate(places)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        return [_outcome(place, process.exitcode) for place, process in zip(places, processes, strict=True)]


def results(count, job, *arguments, **options):
    """For a job that must succeed on every rank."""
    outcomes = launch(count, job, *arguments, **options)
    assert not any(outcome.code for outcome in outcomes), "\n".join(outcome.err for outcome in outcomes)
    return [outcome.result for outcome in outcomes]


def _environment(rank, count, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    agent = {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return LOOPBACK | agent | {name: str(value) for name, value in place.items()}


def _run(environment, place, job, arguments, options):
    os.environ.update(environment)
    torch.set_num_threads(1)
    for descriptor, suffix in (1, ".out"), (2, ".err"):
        os.dup2(os.open(place.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    place.write_bytes(pickle.dumps(job(*arguments, **options)))


def _outcome(place, code):
    result = pickle.loads(place.read_bytes()) if place.exists() else None
    return Outcome(result, code, *(place.with_suffix(suffix).read_text() for suffix in (".out", ".err")))
