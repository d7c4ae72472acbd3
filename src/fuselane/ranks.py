"""The processes that share one model, over torch.distributed.

Each runs the same program, and so reaches the same collectives in the same order. Nothing takes that on trust: before
tensors are exchanged, the hosts compare a digest of what they are about to do.
"""

import hashlib
import secrets
import socket
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from time import monotonic, sleep
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from fuselane import torchrun
from fuselane.errors import ArgumentError, ArgumentTypeError, RankError
from fuselane.locks import Lock

_TIMEOUT = timedelta(minutes=30)  # another machine may still be downloading the model
_PATIENCE = 1.0  # seconds of waiting for the device, between looks at whether the other ranks live


def wanted(shard: object) -> bool:
    """From the option of `LLM`. A script that has set up torch.distributed itself has its own use for the ranks."""
    if shard is None:
        return torchrun.count() > 1 and not (dist.is_initialized() and not _start.cache_info().currsize)
    if not isinstance(shard, bool):
        raise ArgumentTypeError(f"shard is {shard!r:.80}; use True, False or None")
    return shard


@cache
def join(device: torch.device) -> "Ranks":
    """Every rank must call this, each with its own device."""
    if not dist.is_initialized():
        _start()
    return Ranks(device)


@cache
def _start() -> None:
    try:
        store, rank, count = next(dist.rendezvous("env://"))
    except ValueError as error:
        raise ArgumentError(f"shard is True, but torchrun did not start this process: {error}") from None
    # torchrun's store may outlive a set of processes, and would give the next set the addresses of the dead.
    store = dist.PrefixStore(f"fuselane/{store.add(f'fuselane/starts/{rank}', 1)}/", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
    weakref.finalize(_start, _stop)  # at exit. Finalizers run last to first, which atexit would not keep among them.


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Ranks:
    """Hosts talk over gloo. Tensors go over NCCL if each rank has a GPU to itself, and otherwise through the hosts."""

    def __init__(self, device: torch.device):
        self.device, self.rank, self.count = device, dist.get_rank(), dist.get_world_size()
        self._lock, self._failure = Lock(), ""
        self._hosts = self._new_group("gloo")
        self.agree("device", device.type)

        on_gpu = device.type == "cuda"
        place = torch.cuda.get_device_properties(device).uuid if on_gpu else socket.gethostname()
        places = self.gather("place", digest(str(place).encode()))
        self.sharers = places.count(places[self.rank])  # the ranks that draw on this device's memory
        self.on_nccl = on_gpu and len(set(places)) == self.count
        self._tensors = self._new_group("nccl" if self.on_nccl else "gloo")
        if self.on_nccl:
            torch.cuda.set_device(device)
            self.sum(torch.zeros(1, device=device))  # NCCL takes its buffers now, before the cache is sized
            weakref.finalize(self, self._leave_nccl)
        elif on_gpu:
            warnings.warn("ranks share a GPU, so tensors go through the hosts, slowly; start one a GPU", stacklevel=2)

    def gather(self, name: str, number: int) -> list[int]:
        """Every rank's number. All messages between hosts have one size, so two that do not match can be told apart."""
        return self._lock.run(self._gather, name, number)

    def agree(self, name: str, value: object) -> None:
        if len(set(self.gather(name, digest(repr(value).encode())))) > 1:
            raise _disagreement(f"the ranks differ in {name}")

    def random(self) -> int:
        """A new number, the same on every rank."""
        return self.gather("random", secrets.randbits(63))[0]

    def together[Result](self, key: int, work: Callable[[], Result]) -> Result:
        """Do work that exchanges tensors, once it is certain that every rank is about to do that of the same `key`."""

        def run() -> Result:
            if len(set(self._gather("step", key))) > 1:
                raise _disagreement("the ranks differ in their prompts, their options or the order of their calls")
            try:
                return work()
            except BaseException as error:  # the others are now in a collective that this rank will never reach
                self._failure = self._failure or f"rank {self.rank} left a step unfinished ({type(error).__name__})"
                raise

        return self._lock.run(run)

    def sum(self, x: Tensor) -> Tensor:
        return self._exchange(dist.all_reduce, x)

    def max(self, x: Tensor) -> Tensor:
        return self._exchange(partial(dist.all_reduce, op=dist.ReduceOp.MAX), x)

    def from_first(self, x: Tensor) -> Tensor:
        return self._exchange(partial(dist.broadcast, src=0), x)

    def mark(self) -> Callable[[], None]:
        """A function that waits for the exchanges started so far. Only NCCL's can still be running."""
        if not self.on_nccl:
            return lambda: None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return partial(self.wait_until, event.query)

    def wait_until(self, done: Callable[[], bool]) -> None:
        """A kernel of NCCL's waits for a dead rank forever, and torch's watchdog does not see those in a CUDA graph."""
        start, waited = monotonic(), _PATIENCE
        while not done():
            if monotonic() > start + waited:
                with self._connected():
                    if waited > _TIMEOUT.total_seconds():
                        raise RuntimeError(f"a step has taken over {_TIMEOUT}")
                    for peer in set(range(self.count)) - {self.rank}:  # never received; it fails on a closed socket
                        dist.isend(torch.zeros(1, device="cpu"), peer, self._hosts)
                waited += _PATIENCE
            sleep(0)

    def _new_group(self, backend: str) -> dist.ProcessGroup:
        with self._connected():
            return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=_TIMEOUT))

    def _gather(self, name: str, number: int) -> list[int]:
        own = torch.tensor([digest(name.encode()), number], device="cpu")
        table = own.new_empty(self.count, 2)
        with self._connected():
            dist.all_gather(list(table), own, self._hosts)
        names, numbers = table.T.tolist()
        if len(set(names)) > 1:
            raise _disagreement("the ranks differ in the order of their calls")
        return numbers

    def _exchange(self, collective: Callable[..., object], x: Tensor) -> Tensor:
        """In place. NCCL's is queued behind the current stream's work, so a CUDA graph can hold it."""
        sent = x if self.on_nccl else x.cpu()
        with self._connected():
            collective(sent, group=self._tensors)
        return x if sent is x else x.copy_(sent)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        if self._failure:
            raise RankError(f"{self._failure}; start the job again")
        try:
            yield
        except RuntimeError as error:
            self._failure = f"rank {self.rank} lost contact with another, which has died, exited or stalled"
            raise RankError(f"{self._failure}: {error}") from error

    def _leave_nccl(self) -> None:
        """Closing NCCL in the orderly way waits for every rank, and this one may be leaving alone."""
        with suppress(RankError):
            self.mark()()
        self._tensors.abort()


def digest(*parts: bytes) -> int:
    """It fits int64."""
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), signed=True)


def _disagreement(what: str) -> RankError:
    return RankError(
        f"{what}. Ranks that share a model must make the same calls, from one thread; "
        "for a whole model on each, as in data parallelism, use LLM(..., shard=False)"
    )
