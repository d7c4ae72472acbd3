from dataclasses import replace

import numpy as np
import pytest

from fuselane.bench.e2e import latency, script
from fuselane.checkpoint import Checkpoint

# Prompts end at 1.0 s and 1.1 s. Steps then take 0.1 s, but for a stall of 2 s.
TRACE = latency.Trace([np.array([1.0, 1.1, 1.2, 3.2, 3.3]), np.array([1.1, 1.2, 1.3, 3.3, 3.4])], 3.5)


def test_the_clock_gives_each_request_its_own_tokens(monkeypatch):
    monkeypatch.setattr(latency, "perf_counter", iter([10, 11, 13, 16, 20]).__next__)
    clock = latency.Clock()
    for requests in [1], [0, 1], [0, 1]:
        clock.tick(requests)
    trace = clock.stop([2, 2])
    assert ([times.tolist() for times in trace.arrivals], trace.seconds) == ([[3, 6], [1, 3]], 10)


def test_figures():
    assert latency.figures([TRACE], 4, False) == pytest.approx(
        {"wall_seconds": 3.5, "prompt_ms": 1100, "first_token_ms": 1050, "first_step_ms": 100, "half_steps_ms": 100}
        | {"all_steps_ms": 575, "decode_tokens_per_second": 7 / 2.3, "token_median_ms": 100, "token_p99_ms": 2000}
    )


def test_filtering_changes_only_the_scripts_averages():
    assert latency.figures([TRACE], 4, True) == pytest.approx(
        latency.figures([TRACE], 4, False) | {"all_steps_ms": 100}
    )


@pytest.mark.parametrize(("times", "missing"), [([1.0, 1.5], {"half_steps_ms"}), ([1.0], {"token_p99_ms"})])
def test_too_few_tokens_leave_figures_out(times, missing):
    row = latency.figures([latency.Trace([np.array(times)], 2.0)], 1, True)
    assert row["first_token_ms"] == 1000
    assert missing.isdisjoint(row)


def test_decoding_reads_the_weights_each_step_and_the_keys_in_each_window():
    config = replace(Checkpoint.random("llama-3-8b").config, windows=(None, 13))
    keys, windowed = (12 + 13 + 14) + (21 + 22 + 23 + 24), (12 + 13 + 13) + 4 * 13
    expected = (4 * 1000 + (keys + windowed) / 2 * 8) / 2.3
    assert latency.decode_rate(TRACE, [10, 20], config, 1000, 8) == pytest.approx(expected)


def test_the_scripts_columns():
    sizes = {"batch_size": 2, "prompt_length": 10, "prompt_tokens": 20, "new_tokens": 10, "sampling_ms": 0.5}
    headings, values = (
        line.split(",")[:14] for line in script.as_csv(4, [sizes | latency.figures([TRACE], 4, False)]).splitlines()
    )
    assert dict(zip(headings, map(float, values), strict=True)) == pytest.approx(
        {
            "Batch Size": 2,
            "Prompt Length": 10,
            "Prompt Processing Latency (ms)": 1100,
            "Prompt Processing Throughput (tps)": 20 / 1.1,
            "Sampling Latency (ms)": 0.5,
            "Sampling Throughput (tps)": 4000,
            "First Token Generated Latency (ms)": 100,
            "First Token Generated Throughput (tps)": 20,
            "Average Latency of First 2 Tokens Generated (ms)": 100,
            "Average Throughput of First 2 Tokens Generated (tps)": 20,
            "Average Latency of First 4 Tokens Generated (ms)": 575,
            "Average Throughput of First 4 Tokens Generated (tps)": 2 / 0.575,
            "Wall-Clock Latency (s)": 3.5,
            "Wall-Clock Throughput (tps)": 2 * (10 + 4) / 3.5,
        }
    )
