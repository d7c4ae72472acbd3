import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import fuselane
from fuselane.bench import timing
from fuselane.cli import main
from tests.tiny import save_tiny

SMALL = ["--lengths", "2x40", "--heads", "4", "--kv-heads", "2", "--dim", "16"]


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its exit status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", *arguments, "--device", "cpu"])
        return stop.value.code, *capsys.readouterr()

    return run


def saved(name="rows.json"):
    with open(name, newline="") as file:
        return json.load(file) if name.endswith("json") else list(csv.DictReader(file))


def test_importing_the_command_does_not_import_torch():
    code = "import sys, fuselane.cli.bench; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(fuselane.__file__).parents[1]).returncode == 0


def test_attention_prints_a_table_and_writes_files(bench):
    status, out, _ = bench("attention", *SMALL, "--json", "rows.json", "--csv", "rows.csv")
    assert status == 0
    assert all(word in out for word in ("2x40", "sdpa", "TFLOP/s", "torch"))
    assert [(row["engine"], row["heads"], row["keys"]) for row in saved()] == [("fuselane", 4, 80), ("sdpa", 4, 80)]
    assert [float(row["seconds"]) for row in saved("rows.csv")] == [row["seconds"] for row in saved()]


def test_attention_gives_the_floor_and_the_ratio_to_the_best_peer(bench, monkeypatch):
    times = iter([1e-3, 4e-3, 8e-3, 2e-3, 3e-3, 1e-3])
    monkeypatch.setattr(timing, "eager", lambda call, device: next(times))
    flags = ["--peer", "sdpa", "--peer", "unfused", "--peak-tflops", "1", "--peak-bandwidth", "0.001"]
    _, out, err = bench("attention", *SMALL, "--lengths", "9", *flags, "--json", "rows.json")
    assert "on 2 of 2 cases: geometric mean 1.414, least 0.500 (9 heads" in out
    assert "unfused: 8,000 us" in err
    assert saved()[0]["percent_of_floor"] == pytest.approx(100 * (80 * (4 + 2 + 2 + 4) * 16 * 4 / 1e9) / 1e-3)


def test_a_peer_that_can_run_nothing_says_so(bench):
    status, _, err = bench("attention", *SMALL, "--dropout", "0.1", "--peer", "flex")
    assert status == 0
    assert "flex runs none of these cases: it lacks dropout" in err


def test_attention_draws_a_plot(bench):
    pytest.importorskip("matplotlib")
    assert bench("attention", *SMALL, "--backend", "hopper", "--backend", "torch", "--plot", "rows.svg")[0] == 1
    assert all(word in Path("rows.svg").read_text() for word in ("<svg", "fuselane torch", "sdpa", "failed"))


def test_a_plot_without_matplotlib_says_what_to_install(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = bench("attention", *SMALL, "--plot", "rows.png")
    assert (status, out) == (1, "")
    assert "pip install matplotlib" in err


def test_attention_reads_and_writes_rocms_csv(bench):
    text = "dtype,batch size,seqlen,nheads,embedding dim,causal,dropout\n"
    text += 'torch.float16,2,24,3,16,TRUE,0\ntorch.bfloat16,"0,10,40",40,2,8,FALSE,0.1\n'
    Path("in.csv").write_text(text)
    assert bench("attention", "--input_csv", "in.csv", "--output_csv", "out.csv", "--json", "rows.json")[0] == 0
    assert [(row["batch size"], row["seqlen"]) for row in saved("out.csv")] == [("2", "24"), ("0,10,40", "40")]
    written = [float(row[column]) for row in saved("out.csv") for column in ("fwd(ms)", "bwd(ms)")]
    assert written == pytest.approx([row["seconds"] * 1e3 for row in saved()[::2]], abs=1e-4)

    assert "given twice" in bench("attention", "--input-csv", "in.csv", "--output-csv", "in.csv")[2]
    assert Path("in.csv").read_text() == text


def test_a_failure_of_ours_sets_the_exit_status_once_the_rest_have_run(bench):
    status, out, err = bench("attention", *SMALL, "--backend", "hopper", "--backend", "torch", "--json", "rows.json")
    assert status == 1
    assert "failed" in out
    assert "backend 'hopper' cannot run" in err
    assert ["seconds" in row for row in saved()] == [False, True, True]


def test_an_interrupt_loses_no_row_and_no_earlier_result(bench, monkeypatch):
    Path("rows.json").write_text("[]")
    times = [1.0]

    def eager(call, device):
        if not times:
            raise KeyboardInterrupt
        return times.pop()

    monkeypatch.setattr(timing, "eager", eager)
    status, out, err = bench("attention", *SMALL, "--json", "rows.json")
    assert status == 130
    assert "1,000,000" in out
    assert "the rows so far are in rows.partial.json" in err
    assert (len(saved("rows.partial.json")), saved()) == (1, [])

    times += [1.0, 1.0]
    assert bench("attention", *SMALL, "--json", "rows.json")[0] == 0
    assert (len(saved()), list(Path().iterdir())) == (2, [Path("rows.json")])


def test_linear(bench):
    save_tiny("tiny", tokenizer=False)
    assert bench("linear", "tiny", "--tokens", "3", "--each", "--peer", "none", "--json", "rows.json")[0] == 0
    cases, formats = ["qkv x 3", "output x 3", "gate_up x 3", "down x 3"], ["int4", "nf4", "fp8", "float32"]
    assert [(row["case"], row["weights"]) for row in saved()] == [(case, name) for case in cases for name in formats]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["attention", "sparse"], "no case matches 'sparse'; choose from dense-"),
        (["attention", "--peer", "cudnn"], "no peer matches 'cudnn'; choose from sdpa, flex, unfused, none"),
        (["attention", "--backend", "fast"], "backend is 'fast'"),
        (["attention", "--lengths", "3,4", "--layout", "dense"], "needs equal lengths"),
        (["attention", *SMALL, "--page-size", "8"], "page_size applies to decode"),
        (["attention", *SMALL, "--window", "0"], "window is 0"),
        (["attention", *SMALL, "--json", "."], "already exists"),
        (["attention", *SMALL, "--json", "rows", "--csv", "./rows"], "'rows' is given twice"),
        (["attention", "--suite", "all"], "suite is 'all'; use one of built-in, flash, seeded"),
        (["attention", "--measure", "backward"], "decode has no backward pass"),
        (["attention", "--lengths", "3,4", "--bias"], "a bias needs the dense layout"),
        (["attention", *SMALL, "--dropout", "1"], "dropout is 1.0"),
        (["attention", *SMALL, "--peak-tflops", "1"], "the floor needs --peak-bandwidth too"),
        (["attention", *SMALL, "--peak-tflops", "0", "--peak-bandwidth", "1"], "--peak-tflops is 0.0"),
        (["attention", *SMALL, "--plot", "rows.doc"], "plot is 'rows.doc'"),
        (["attention", *SMALL, "--output-csv", "out.csv"], "--output-csv needs --input-csv"),
        (["attention", "--input-csv", "in.csv", "--kv-heads", "2"], "leave out --kv-heads"),
        (["attention", "--input-csv", "in.csv"], "input CSV 'in.csv' does not exist"),
        (["linear", "llama-9"], "neither a config.json nor a preset"),
    ],
)
def test_bad_arguments(bench, arguments, message):
    status, out, err = bench(*arguments)
    assert (status, out) == (1, "")
    assert message in err
