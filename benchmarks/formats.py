"""Size, speed and quality of one model in every format, as the engine runs it. It needs the `eval` extra.

Calibration's results are kept in --work, and used again if they are there.
"""

import argparse
import math
import time
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from quality import LENGTH, read_windows

from fuselane import LLM
from fuselane.integrations.lm_eval import FuselaneLM
from fuselane.quantize import calibrate, quantize_checkpoint

FORMATS = {
    "stored": {},
    "fp8": {"weights": "fp8"},
    "nf4": {"weights": "nf4"},
    "int4": {"weights": "int4"},
    "calibrated": {},
    "fp8-cache": {"kv_cache": "fp8"},
    "fp8-attention": {"attention": "fp8"},
}


def load(name: str, arguments: argparse.Namespace) -> FuselaneLM:
    model, options, made = arguments.model, FORMATS[name], arguments.work / name
    if name == "calibrated":
        if not made.exists():
            quantize_checkpoint(model, made, text=arguments.calibration, device=arguments.device)
        model = made
    elif name.startswith("fp8-"):
        if not made.exists():
            calibrate(model, made, text=arguments.calibration, dtype=arguments.dtype, device=arguments.device)
        options = options | {"scales": made}
    place = {"dtype": arguments.dtype, "device": arguments.device}
    return FuselaneLM(model, max_context=2 * LENGTH, cache_tokens=16 * LENGTH, **place, **options)


def perplexity(llm: LLM, windows: list[list[int]]) -> float:
    scores = llm.score([(window[:1], window[1:]) for window in windows])
    return math.exp(-sum(score.logprob for score in scores) / (len(windows) * (LENGTH - 1)))


def tokens_a_second(llm: LLM, prompt: list[int]) -> float:
    """Of one sequence, from the best times for 258 new tokens and for 2."""

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        llm.generate([prompt], max_new_tokens=tokens, ignore_eos=True)
        return time.perf_counter() - start

    long, short = (min(seconds(tokens) for _ in range(3)) for tokens in (258, 2))
    return 256 / (long - short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder, in floats")
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as WikiText-2's wiki.test.raw")
    parser.add_argument("calibration", type=Path, help="another, such as wiki.valid.raw")
    parser.add_argument("--work", type=Path, required=True, help="a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tasks", nargs="*", default=["lambada_openai", "piqa"], help="lm-eval's")
    parser.add_argument("--include-path", help="a folder of further tasks")
    parser.add_argument("--limit", type=int, help="the most examples of each task")
    parser.add_argument("--dtype")
    parser.add_argument("--device")
    arguments = parser.parse_args()

    arguments.work.mkdir(exist_ok=True)
    windows = read_windows(arguments.model, arguments.text).tolist()
    for name in arguments.formats:
        llm = (adapter := load(name, arguments)).llm
        row = {"MB": llm.weight_bytes / 1e6, "tok/s": tokens_a_second(llm, windows[0][:128])}
        row["perplexity"] = perplexity(llm, windows)
        if arguments.tasks:
            manager = TaskManager(include_path=arguments.include_path)
            options = {"task_manager": manager, "limit": arguments.limit, "bootstrap_iters": 0, "log_samples": False}
            for task, scores in simple_evaluate(adapter, tasks=arguments.tasks, **options)["results"].items():
                row |= {f"{task} {key.removesuffix(',none')}": x for key, x in scores.items() if isinstance(x, float)}
        print(name, *(f"{key} {value:.5g}" for key, value in row.items()), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
