import pytest
import torch

from fuselane.bench.attention import rocm_csv
from fuselane.errors import ArgumentError

HEADINGS = "dtype,batch size,seqlen,nheads,embedding dim,causal,dropout"
CLEAN = f'{HEADINGS}\ntorch.float16,4,2048,16,64,TRUE,0.1\ntorch.bfloat16,"0,1000,1000,4000",4000,8,128,FALSE,0\n'


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "in.csv").write_bytes(text.encode())
        return rocm_csv.read(tmp_path / "in.csv")

    return run


def test_a_row_is_a_forward_and_a_backward_case(read):
    (_, dense, backward), (_, ragged, _) = read(CLEAN)
    assert (dense.lengths, dense.heads, dense.kv_heads, dense.dim) == ((2048,) * 4, 16, 16, 64)
    assert (dense.causal, dense.dropout, dense.dtype, backward.measure) == (True, 0.1, torch.float16, "backward")
    assert (ragged.layout, ragged.lengths, ragged.causal) == ("ragged", (1000, 3000), False)


def test_values_go_under_their_own_headings_and_ragged_work_is_counted_by_sequence(read):
    entries = read(CLEAN)
    names = [case.name for entry in entries for case in entry[1:]]
    outcomes = {"seconds": 1e-3}, {"seconds": 4e-3}, {"seconds": 1e-3}, {"error": "no"}
    rows = [{"case": name, "engine": "fuselane"} | outcome for name, outcome in zip(names, outcomes, strict=True)]
    written = rocm_csv.render(entries, [*rows, {"case": names[0], "engine": "fa2", "seconds": 9}])
    assert written.splitlines() == [
        f"{HEADINGS},fwd(ms),bwd(ms),fwd(tflops),bwd(tflops),fwd+bwd(tflops)",
        "torch.float16,4,2048,16,64,TRUE,0.1,1.0000,4.0000,34.3597,21.4748,24.0518",
        'torch.bfloat16,"0,1000,1000,4000",4000,8,128,FALSE,0.0,1.0000,,40.9600,,',
    ]
    assert read(written) == entries


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",,\r"),
        "Shapes, March\n,,\n" + CLEAN + "\n,,,,,,\n",
        CLEAN.replace("TRUE", "True").replace("2048", '"2,048"').replace(",16,", ", 16.0 ,").replace("0.1", "10%"),
        "sep=;\nDropout;Causal;DType;Batch Size;SeqLen;NHeads;Embedding_Dim;Note\n"
        "0,1;WAHR;torch.float16;4;2.048;16;64;a\n0;FALSCH;bfloat16;0, 1000, 1000, 4000;4 000;8;128\n",
        HEADINGS.replace(",", "\t")
        + "\nfloat16\t4\t2048\t16\t64\t1\t1E-01\nbfloat16\t0,1000,1000,4000\t4000\t8\t128\t0\t0",
    ],
)
def test_a_file_as_a_spreadsheet_saves_it(read, text):
    assert [entry.cells for entry in read(text)] == [entry.cells for entry in read(CLEAN)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.float16", "int8", "row 2, column 'dtype' is 'int8'; use one of torch.float16"),
        (",4,", ",0,", "row 2, column 'batch size' is '0'"),
        (",4,", ',"128,256",', "row 2, column 'batch size' is '128,256'"),
        (",4,", ",9999999,", "row 2, column 'batch size' is '9999999'; use a count from 1 to 1048576"),
        ("2048", "20.48", "row 2, column 'seqlen' is '20.48'"),
        ("2048", "2.000", "row 2, column 'seqlen' is '2.000'; use plain digits"),
        (",16,", ",,", "row 2, column 'nheads' is empty"),
        (",128,", ",-128,", "row 3, column 'embedding dim' is '-128'"),
        ("TRUE", "maybe", "row 2, column 'causal' is 'maybe'; use TRUE or FALSE"),
        ("0.1", "nan", "row 2, column 'dropout' is 'nan'"),
        ("0.1", "10", "row 2, column 'dropout' is '10'"),
        (",FALSE,0", ",FALSE", "row 3, column 'dropout' is empty"),
        ('4000"', '3999"', "row 3, column 'batch size' .* seqlen, which is 4000"),
        ("1000,1000", "1000,999", "row 3, column 'batch size' .* offsets that rise"),
        ('"', "", "row 3, has more cells than headings"),
        ("nheads", "heads", "has no columns named 'nheads'"),
        ("dropout", "dropout,seqlen", "has 2 columns named 'seqlen'"),
        (CLEAN, HEADINGS, "has no rows"),
        (CLEAN, "", "has no columns named 'dtype'"),
    ],
)
def test_a_bad_value_is_named(read, old, new, message):
    with pytest.raises(ArgumentError, match=message):
        read(CLEAN.replace(old, new))
