import os
from functools import partial

import pytest
import torch

from fuselane.bench import attention, recovery
from fuselane.bench.attention import cases, engines, peers
from fuselane.bench.rows import recording_failure

CPU = torch.device("cpu")


def test_rows_after_a_fault_run_in_a_new_process(monkeypatch):
    monkeypatch.setattr(recovery, "_is_usable", lambda device: False)  # only in this process
    case = cases.parse("2x8", torch.float32).changed(heads=2, kv_heads=1, dim=8, measure="backward")
    faulty = engines.Engine("faulty", lambda case, inputs: 1 / 0)
    dying = engines.Engine("dying", engines.ours(None).prepare, setting=partial(os._exit, 1))
    rows = list(attention.run([case], [faulty, engines.ours(None), *peers.usual(CPU), dying], CPU))
    errors = ["ZeroDivisionError: division by zero", None, None, "its process died with exit code 1"]
    assert [row.get("error") for row in rows] == errors


@pytest.mark.parametrize(
    ("action", "status"),
    [(lambda: torch.empty(1 << 60, dtype=torch.int8), "out of memory"), (lambda: torch.empty(-1), "failed")],
)
def test_running_out_of_memory_is_told_from_other_failures(action, status):
    with recording_failure(row := {}):
        action()
    assert row["status"] == status
