"""GPU timing, on a model of a GPU: one queue, which runs each piece of work once the host has given it."""

from types import SimpleNamespace

import pytest
import torch

from fuselane.bench import timing

GPU = torch.device("cuda", 0)


class Machine:
    def __init__(self):
        self.now = self.busy_until = 0.0

    def launch(self, host, gpu):
        self.now += host
        self.busy_until = max(self.busy_until, self.now) + gpu

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def event(self, enable_timing):
        def record():
            self.launch(2e-6, 0)
            event.time = self.busy_until

        event = SimpleNamespace(record=record, query=lambda: event.time <= self.now)
        event.elapsed_time = lambda end: (end.time - event.time) * 1e3
        return event


@pytest.fixture
def machine(monkeypatch):
    machine, card = Machine(), SimpleNamespace(L2_cache_size=50 << 20)
    filler = SimpleNamespace(zero_=lambda: machine.launch(5e-6, 85e-6))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch, "zeros", lambda *shape, **options: filler)
    monkeypatch.setattr(torch.cuda, "Event", machine.event)
    monkeypatch.setattr(torch.cuda, "synchronize", machine.synchronize)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(timing, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(timing, "sleep", lambda seconds: None)
    return machine


@pytest.mark.parametrize("host", [10e-6, 100e-6, 400e-6, 3e-3])
@pytest.mark.parametrize("gpu", [8e-6, 200e-6, 50e-3])
def test_the_gpus_time_and_the_hosts_are_kept_apart(machine, host, gpu):
    assert timing.eager(lambda: machine.launch(host, gpu), GPU) == pytest.approx(gpu)
    assert timing.host(lambda: machine.launch(host, gpu), GPU) == pytest.approx(host)


def test_a_call_that_waits_for_the_gpu_is_charged_for_it(machine):
    def call():
        machine.synchronize()
        machine.launch(300e-6, 20e-6)

    assert timing.eager(call, GPU) == pytest.approx(320e-6)


def test_copies_overflow_the_cache_behind_amds_l2(machine, monkeypatch):
    assert timing.copies_to_overflow_cache(50 << 20, GPU) == 3
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert timing.copies_to_overflow_cache(64 << 20, GPU) == 12
