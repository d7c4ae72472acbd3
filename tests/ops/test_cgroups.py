"""A container's memory limit, in a mock of /proc and /sys."""

from types import SimpleNamespace

import psutil
import pytest

from fuselane import LLM
from fuselane.errors import OutOfMemoryError
from fuselane.ops import cgroups
from fuselane.ops.device import free_memory

HOST = 64 << 30


def v2(limit, used):
    return {"memory.max": limit, "memory.current": used, "memory.stat": "anon 9\nactive_file 20\ninactive_file 30"}


def v1(limit, used):
    stats = "inactive_file 1\ntotal_active_file 20\ntotal_inactive_file 30"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stats}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def contain(membership, groups):
        files = {f"sys/fs/cgroup/{group}/{name}": text for group, own in groups.items() for name, text in own.items()}
        for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    return contain


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        pytest.param("0::/", {"": v2(1000, 400)}, 650, id="container"),
        pytest.param("0::/job/step", {"job": v2(1000, 900), "job/step": v2(800, 100)}, 150, id="tighter parent"),
        pytest.param("0::/job/step", {"job": v2("max", 900), "job/step": v2(800, 100)}, 750, id="own limit"),
        pytest.param("0::/job", {"job": v2("max", 900), "other": v2(10, 0)}, HOST, id="no limit"),
        pytest.param("0::/", {"": v2(2 * HOST, 0)}, HOST, id="tighter host"),
        pytest.param("0::/", {"": v2(1000, 2000)}, 0, id="over the limit"),
        pytest.param("5:cpu:/a\n4:memory:/docker/1f\n0::/", {"memory": v1(1000, 400)}, 650, id="v1 container"),
        pytest.param("4:memory:/", {"memory": v1(9223372036854771712, 400)}, HOST, id="v1 with no limit"),
        pytest.param(None, {}, HOST, id="not Linux"),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(contain, membership, groups, free):
    contain(membership, groups)
    assert free_memory("cpu") == free


def test_a_model_that_would_pass_the_limit_is_refused(contain):
    contain("0::/", {"": v2(3_000_000_000, 1_000_000_000)})
    with pytest.raises(OutOfMemoryError, match=r"cpu has 2\.00 GB free"):
        LLM.random("llama-3.2-1b", device="cpu")
