"""The command, its files and its refusals."""

import os
import shutil

import numpy as np
import pytest

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

import onnx

from fuselane.cli import main
from fuselane.errors import ArgumentError, CheckpointError, FuselaneError, NotFoundError, UnsupportedError
from fuselane.onnx import fuse
from fuselane.onnx.fusion import files, layers
from tests.onnx.written import multi_head, normal, session, write


@pytest.fixture
def source(tmp_path):
    (tmp_path / "model").mkdir()
    return write(tmp_path / "model/in.onnx", f"p = MatMul(q, weight) {multi_head(q='p')}", weight=normal(32, 32))


@pytest.fixture
def external(source):
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights.bin")
    return source


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_reports_layers_reasons_differences_and_times(tmp_path, capsys):
    body = """xt = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, xt) ["first"] w = Softmax(s) h = MatMul(w, x)
        t = MatMul(h, xt) ["second"] u = Softmax<axis=2>(t) y = MatMul(u, x)"""
    source = write(tmp_path / "in.onnx", body, "float[B,2,S,8] x", "float[B,2,S,8] y")
    with pytest.raises(SystemExit, match="0"):
        main(["onnx", "fuse", str(source), str(tmp_path / "out.onnx"), "--batch", "2", "--length", "5"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [
        "fused 1 of 2 attention layers: 1 MultiHeadAttention",
        "  skipped 'second': its softmax is not over the keys",
    ]
    batch, new, past, difference, *times = map(float, lines[5].removeprefix("padded on the right").split())
    assert (batch, new, past, len(times)) == (2, 5, 0, 2)
    assert difference < 1e-5


def test_a_graph_without_attention_fails(tmp_path, capsys):
    source = write(tmp_path / "in.onnx", "y = Softmax(x)", "float[B,4] x", "float[B,4] y")
    with pytest.raises(SystemExit, match="1"):
        main(["onnx", "fuse", str(source), str(tmp_path / "out.onnx")])
    assert "fused 0 of 0" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["in.onnx"]


def test_a_mismatch_writes_nothing(external, tmp_path, monkeypatch):
    def misread(*arguments, read=layers.read):
        layer = read(*arguments)
        layer.scale *= 1.01
        return layer

    monkeypatch.setattr(layers, "read", misread)
    before = contents(tmp_path)
    with pytest.raises(UnsupportedError, match="'y' differs from the source's"):
        fuse(external, tmp_path / "out.onnx")
    assert contents(tmp_path) == before


def test_a_fused_graph_has_nothing_left_to_fuse(source, tmp_path):
    fuse(source, tmp_path / "once.onnx")
    with pytest.raises(UnsupportedError, match="already GroupQueryAttention"):
        fuse(tmp_path / "once.onnx", tmp_path / "twice.onnx")


def test_external_data_moves_with_the_output(external, tmp_path):
    before, weight = contents(external.parent), onnx.load(external).graph.initializer[0].raw_data
    fuse(external, tmp_path / "other/out.onnx")
    assert contents(external.parent) == before
    shutil.rmtree(external.parent)
    assert sorted(os.listdir(tmp_path / "other")) == ["out.onnx", "out.onnx.data"]
    assert onnx.load(tmp_path / "other/out.onnx").graph.initializer[0].raw_data == weight
    session(tmp_path / "other/out.onnx")


def test_weights_too_large_for_one_file_go_beside_it(source, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_INLINE_BYTES", 1000)
    fuse(source, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 32 * 32 * 4


def test_the_source_is_never_replaced(source):
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="out.onnx.data")
    before = contents(source.parent)
    for output in (source, source.with_name("out.onnx")):
        with pytest.raises(ArgumentError, match="already exists"):
            fuse(source, output)
    assert contents(source.parent) == before


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "hard link"])
def test_external_data_never_leads_out_of_the_folder(external, tmp_path, way):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    if way.endswith("link"):
        (os.symlink if way == "link" else os.link)(outside, external.with_name("weights.bin"))
    else:
        model = onnx.load(external, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../weights.bin" if way == "parent" else str(outside)
        external.write_bytes(model.SerializeToString())
    with pytest.raises(CheckpointError, match=r"its folder|hard link"):
        fuse(external, tmp_path / "out.onnx")


def test_missing_or_short_external_data(external, tmp_path):
    os.truncate(external.with_name("weights.bin"), 100)
    with pytest.raises(CheckpointError, match=r"'weights\.bin', which is cut short"):
        fuse(external, tmp_path / "out.onnx")
    external.with_name("weights.bin").unlink()
    with pytest.raises(NotFoundError, match=r"'weights\.bin', which is missing"):
        fuse(external, tmp_path / "out.onnx")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b'{"a": 1}', None])
def test_a_file_that_is_not_onnx(source, tmp_path, content):
    source.write_bytes(source.read_bytes()[:900] if content is None else content)
    with pytest.raises(CheckpointError, match="is not an ONNX model"):
        fuse(source, tmp_path / "out.onnx")


def test_a_damaged_graph_gets_a_message_or_a_checked_result(source, tmp_path):
    whole, random, refused = source.read_bytes(), np.random.default_rng(0), 0
    structure = [*range(250), *range(len(whole) - 350, len(whole))]
    for trial in range(60):
        damaged = bytearray(whole)
        damaged[random.choice(structure)] = random.integers(256)
        source.write_bytes(damaged)
        try:
            assert fuse(source, tmp_path / f"{trial}.onnx", length=4).fused == 1
        except FuselaneError:
            refused += 1
            assert not (tmp_path / f"{trial}.onnx").exists()
    assert refused


@pytest.mark.parametrize(
    "option", [{"world_size": 0}, {"batch": 1.5}, {"length": -1}, {"tolerance": float("nan")}, {"device": "tpu"}]
)
def test_bad_options_are_named(source, tmp_path, option):
    with pytest.raises(FuselaneError, match=f"^{next(iter(option))} must"):
        fuse(source, tmp_path / "out.onnx", **option)
