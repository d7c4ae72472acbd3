import csv
import json
from pathlib import Path

import pytest

from fuselane.bench.e2e import script
from fuselane.checkpoint import Checkpoint
from fuselane.cli import bench_script, main
from fuselane.errors import ArgumentError
from tests.bench.inline import run_inline
from tests.tiny import BOS, save_tiny

SWEEP = ["-b", "2", "-s", "6", "-g", "2", "--repeats", "1"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("models") / "=tiny")
    return folder


@pytest.fixture
def e2e(capsys, tmp_path, monkeypatch, tiny):
    """Runs the command in a folder that holds only the model, and returns its exit status, output and messages."""
    monkeypatch.chdir(tmp_path)
    Path("=tiny").symlink_to(tiny)
    run_inline(monkeypatch)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", "e2e", "--device", "cpu", *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def saved(path="rows.csv"):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("source", [["=tiny"], ["--random", "=tiny"]])
def test_each_engine_takes_its_own_4_bit_format(e2e, source):
    pytest.importorskip("bitsandbytes")
    peers = ["--peer", "transformers", "--peer", "transformers:stored"]
    status, out, _ = e2e(*source, *SWEEP, "--ragged", "--weights", "int4", *peers, "--csv", "rows.csv")
    assert status == 0
    assert all(word in out for word in ("2x6-ragged", "nf4", "sdpa", "p99"))
    assert [(row["weights"], row["status"], row["model"], row["prompt_tokens"]) for row in saved()] == [
        (weights, "ok", "'=tiny", "9") for weights in ("int4", "nf4", "float32")
    ]


@pytest.mark.parametrize("weights", ["nf4", "fp8"])
@pytest.mark.parametrize("source", [["=tiny"], ["--random", "=tiny"]], ids=["stored", "random"])
def test_formats_with_no_kernel_are_timed_under_their_own_names(e2e, source, weights):
    status, _, _ = e2e(*source, *SWEEP, "--weights", weights, "--csv", "rows.csv")
    assert (status, [(row["weights"], row["status"]) for row in saved()]) == (0, [(weights, "ok")])


def test_the_default_is_the_devices_suite(e2e):
    assert e2e("=tiny", "--repeats", "1", "--json", "rows.json")[0] == 0
    rows = json.loads(Path("rows.json").read_text())
    assert [(row["case"], row["engine"], row["new_tokens"]) for row in rows] == [
        *(("batch-1", "fuselane", 64), ("ragged-8", "fuselane", 512))
    ]


def test_the_scripts_command_line_writes_the_scripts_file(e2e):
    Path("prompts.json").write_text('{"600": "Too long for the model", "6": "Hello there"}')
    flags = (
        "-bt pt-eager -m not/used --hf-dir-path =tiny -f prompts.json -p fp32 -g 1 -d cpu -id 0 -w 1 -n 2 --seed 2 -t"
    )
    status, _, _ = e2e(*flags.split(), "-b", "1 2", "-s", "600 6", "--use_buffer_share", "--anomaly-filtering")
    [path] = Path().glob("benchmark_pt_e2e_????-??-??_??:??:??.csv")
    rows = saved(path)
    assert status == 0
    assert [(row["Batch Size"], row["Prompt Length"], row["engine"], row["status"]) for row in rows] == [
        (batch, length, "transformers", status) for batch in "12" for length, status in [("600", "failed"), ("6", "ok")]
    ]
    assert list(rows[0])[13:18] == ["Wall-Clock Throughput (tps)", "case", "engine", "status", "first_token_ms"]
    assert [name for name in list(rows[1])[:14] if not rows[1][name]] == [
        *("Average Latency of First 0 Tokens Generated (ms)", "Average Throughput of First 0 Tokens Generated (tps)")
    ]


@pytest.mark.parametrize(("flag", "status"), [("--peer", 0), ("--engine", 1)])
def test_a_peers_failure_sets_the_exit_status_only_if_nothing_ran(e2e, monkeypatch, flag, status):
    monkeypatch.setattr("fuselane.bench.e2e.engines.transformers._load", lambda *_: 1 / 0)
    assert e2e("=tiny", *SWEEP, flag, "transformers")[0] == status


def test_a_plot_shows_a_row_that_failed(e2e):
    pytest.importorskip("matplotlib")
    assert e2e("=tiny", *SWEEP, "-s", "600", "--plot", "rows.svg")[0] == 1
    assert all(word in Path("rows.svg").read_text() for word in ("Batches", "First token", "fuselane", "failed"))


@pytest.mark.parametrize("device", ["cpu", None])
def test_the_scripts_device_id(device):
    assert bench_script.device(device, 0) == device
    assert bench_script.device("cuda", 1) == bench_script.device(None, 1) == "cuda:1"


@pytest.mark.parametrize(
    "content",
    [
        '{"3": "a\\nb", "6": "a\\nb"}',
        '\ufeff{\r\n\t"6": "a\r\nb",\r\n\t" 03 ": "a\r\nb",\r\n\t"note": 1\r\n}\r\n',
        '{"3": "a\\nb", "3": "a\\nb", "6": "a\\nb", "9": null}',
    ],
)
def test_prompts_are_cut_or_padded_as_the_script_does(tiny, tmp_path, content):
    (path := tmp_path / "prompts.json").write_bytes(content.encode())
    prompts = script.read_prompts(path, [3, 6], Checkpoint.open(tiny).tokenizer)
    assert prompts == {3: (BOS, *b"a\n"), 6: (BOS, BOS, BOS, *b"a\nb")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"3": "a"\n"4": "b"}', "not valid JSON .*line 2"),
        ('[["3", "a"]]', "must hold one object"),
        ('{"4": "a"}', "no key \"3\".* It has '4'"),
        ('{"3": "a", "3": "b"}', "two prompts for the length 3"),
        ('{"3": ""}', "give some text"),
        ('{"3": [1, 2]}', "give some text"),
    ],
)
def test_a_bad_prompts_file_says_why(tiny, tmp_path, content, message):
    (path := tmp_path / "prompts.json").write_text(content)
    with pytest.raises(ArgumentError, match=message):
        script.read_prompts(path, [3], Checkpoint.open(tiny).tokenizer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either a model or --random"),
        ("=tiny -m other", "given twice"),
        ("=tiny --suite tpu", "suite is 'tpu'"),
        ("=tiny --engine fast", "no engine matches 'fast'"),
        ("=tiny --engine none", "no engine to run"),
        ("=tiny --engine transformers:fp4", "no weights 'fp4'; use transformers:stored, transformers:nf4"),
        ("=tiny -p int8", "engine fuselane has no weights 'int8'"),
        ("=tiny -p int4 -bt pt-compile", "engine transformers-compiled has no weights 'int4'"),
        ("=tiny -p fp32 --dtype float16", "--precision sets"),
        ("=tiny -p bf4", "--precision is 'bf4'"),
        ("=tiny -bt tf", "--benchmark-type is 'tf'"),
        ("=tiny -b 1,0", "--batch-sizes is '1,0'"),
        ("=tiny -s 99999999", "--prompt-lengths is '99999999'"),
        ("=tiny -id 1", "--device-id is 1, but --device is 'cpu'"),
        ("=tiny --temperature -1", "temperature is -1"),
        ("=tiny --peak-bandwidth 0", "--peak-bandwidth is 0.0"),
        ("=tiny --use_buffer_share", "is for the engine onnxruntime"),
        ("=tiny --engine transformers --cache-tokens 9", "--cache-tokens is for the engine fuselane"),
        ("=tiny -o absent.onnx", "'absent.onnx' does not exist"),
        ("=tiny -f absent.json", "prompts file 'absent.json' does not exist"),
        ("--random =tiny -f prompts.json", "--prompts-file needs a tokenizer"),
    ],
)
def test_bad_arguments(e2e, arguments, message):
    status, out, err = e2e(*arguments.split())
    assert (status, out) == (1, "")
    assert message in err
