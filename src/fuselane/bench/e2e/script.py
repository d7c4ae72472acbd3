"""The files of ONNX Runtime's benchmark_e2e.py: its prompts, and its CSV."""

import json
import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from fuselane.bench import report
from fuselane.bench.rows import Row
from fuselane.checkpoint import Tokenizer
from fuselane.engine import arguments
from fuselane.errors import ArgumentError

_EXAMPLE = '{"16": "Some text", "64": "A longer text"}'
# These follow the script's columns, in this order even if the first row failed.
_LEADING = (
    *("case", "engine", "status", "first_token_ms", "token_median_ms", "token_p99_ms", "peak_gigabytes"),
    *("percent_of_roof", "extra_gigabytes", "startup_seconds", "tokens_per_second", "decode_tokens_per_second"),
)


def read_prompts(path: Path, lengths: Sequence[int], tokenizer: Tokenizer) -> dict[int, tuple[int, ...]]:
    """The tokens for each length. A long text is cut, and a short one has its first token repeated in front."""
    name, content = f"prompts file {os.fspath(path)!r}", arguments.text_file("prompts file", path)
    try:  # Objects come as tuples of pairs, so that a repeated key shows. A text may hold bare tabs and line breaks.
        entries = json.loads(content, object_pairs_hook=tuple, strict=False)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not valid JSON ({error}); it should look like {_EXAMPLE}") from None
    if not isinstance(entries, tuple):
        raise ArgumentError(f"{name} must hold one object, from token counts to texts, as in {_EXAMPLE}")

    texts: dict[int, object] = {}
    for key, text in entries:
        is_length = re.fullmatch(r"\s*\d{1,9}\s*", key)  # any other key is a note
        if is_length and texts.setdefault(int(key), text) != text:
            raise ArgumentError(f"{name} has two prompts for the length {int(key)}; keep one")
    prompts = {}
    for length in lengths:
        if length not in texts:
            keys = ", ".join(repr(key) for key, _ in entries) or "none"
            raise ArgumentError(f'{name} has no key "{length}"; add it, or choose --prompt-lengths. It has {keys:.200}')
        if not isinstance(text := texts[length], str) or not (ids := tokenizer.encode(text) if text else []):
            raise ArgumentError(f'{name} has {text!r:.60} for "{length}"; give some text in quotes')
        prompts[length] = tuple(ids[:1] * (length - len(ids)) + ids[:length])
    return prompts


def csv_path(benchmark_type: str) -> Path:
    moment = datetime.now().strftime("%Y-%m-%d_%H-%M-%S" if os.name == "nt" else "%Y-%m-%d_%H:%M:%S")
    return Path(f"benchmark_{benchmark_type.partition('-')[0]}_e2e_{moment}.csv")


def as_csv(steps: int, rows: Sequence[Row]) -> str:
    """The script's 14 columns for a generation length of `steps`, then the rows' own fields."""
    return report.as_csv([_columns(steps, row) | dict.fromkeys(_LEADING) | row for row in rows])


def _columns(steps: int, row: Row) -> Row:
    columns = {"Batch Size": row["batch_size"], "Prompt Length": row["prompt_length"]}
    for heading, field, tokens in [
        ("Prompt Processing {}", "prompt_ms", row["prompt_tokens"]),
        ("Sampling {}", "sampling_ms", row["batch_size"]),
        ("First Token Generated {}", "first_step_ms", row["batch_size"]),
        (f"Average {{}} of First {steps // 2} Tokens Generated", "half_steps_ms", row["batch_size"]),
        (f"Average {{}} of First {steps} Tokens Generated", "all_steps_ms", row["batch_size"]),
    ]:
        columns[heading.format("Latency") + " (ms)"] = (milliseconds := row.get(field))
        columns[heading.format("Throughput") + " (tps)"] = milliseconds and 1e3 * tokens / milliseconds
    # The script counts the prompt's tokens, and not the new token that its pass gives.
    seconds, tokens = row.get("wall_seconds"), row["prompt_tokens"] + row["new_tokens"] - row["batch_size"]
    return columns | {"Wall-Clock Latency (s)": seconds, "Wall-Clock Throughput (tps)": seconds and tokens / seconds}
