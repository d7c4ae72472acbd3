"""Running lm-eval's tasks on a model, from names to a results file."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

from fuselane import ranks, torchrun
from fuselane.checkpoint import Checkpoint
from fuselane.engine import arguments
from fuselane.errors import ArgumentError, NotFoundError, UnsupportedError
from fuselane.extras import require
from fuselane.staging import staged

TASKS = ("hellaswag", "lambada_openai", "piqa", "winogrande")


def evaluate(
    model: str | os.PathLike[str],
    tasks: str | Sequence[str] = TASKS,
    *,
    include_path: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    use_flash_attention: bool = True,
    output_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The harness's results, with these arguments as "args" and the evaluation's seconds as "duration".

    Args:
        model: A name on the Hugging Face hub, or a folder.
        tasks: Names of tasks, groups or tags, as a list or joined by commas. Shell wildcards match several.
        include_path: A folder of further tasks.
        limit: The most examples of each task.
        num_fewshot: Solved examples before each question. The default is the task's own.
        chat: Put each prompt in the model's chat template.
        use_flash_attention: False runs transformers' model with its plain, unfused attention, for comparison.
        output_file: A new file, for the results as JSON. Of ranks that share the model, only the first writes it.
        options: Those of `LLM`.
    """
    require("eval", "evaluation", "lm_eval", "accelerate")
    args = {
        "model": model,
        "tasks": _names(tasks),
        "include_path": include_path,
        "limit": None if limit is None else arguments.whole("limit", limit),
        "num_fewshot": None if num_fewshot is None else arguments.whole("num_fewshot", num_fewshot, 0),
        "chat": arguments.flag("chat", chat),
        "use_flash_attention": arguments.flag("use_flash_attention", use_flash_attention),
        "output_file": output_file,
    } | options
    sharded = ranks.wanted(options.get("shard"))
    if sharded and not use_flash_attention:
        raise UnsupportedError("unfused attention runs on transformers, and cannot be split among ranks; leave one out")
    if sharded and torchrun.rank():
        output_file = None

    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable

    from fuselane.integrations.lm_eval import FuselaneLM

    # The harness prints as it goes, and standard output is for results.
    with nullcontext() if output_file is None else staged(output_file) as file, redirect_stdout(sys.stderr):
        manager, names = _find(_names(tasks), include_path)
        adapter = FuselaneLM(model, **options) if use_flash_attention else _unfused(model, **options)
        start = time.perf_counter()
        try:
            with _as_first_rank():
                results = simple_evaluate(
                    adapter,
                    tasks=names,
                    task_manager=manager,
                    limit=limit,
                    num_fewshot=num_fewshot,
                    apply_chat_template=chat,
                    log_samples=False,
                )
        except OSError as error:
            raise NotFoundError(f"the data of {', '.join(names):.200} could not be read: {error}") from error
        results |= {"args": args, "duration": time.perf_counter() - start}
        if file is not None:
            file.write_text(json.dumps(results, indent=2, default=handle_non_serializable) + "\n", encoding="utf-8")
    return results


@contextmanager
def _as_first_rank() -> Iterator[None]:
    """The harness withholds its results from any other."""
    if (own := os.environ.get("LOCAL_RANK")) is not None:
        os.environ["LOCAL_RANK"] = "0"
    try:
        yield
    finally:
        if own is not None:
            os.environ["LOCAL_RANK"] = own


def _names(tasks: str | Sequence[str]) -> list[str]:
    listed = [tasks] if isinstance(tasks, str) else arguments.items("tasks", tasks, "a list of names")
    if not (names := [name for item in listed for name in str(item).replace(",", " ").split()]):
        raise ArgumentError(f"tasks is {tasks!r}; name at least one, such as 'piqa'")
    return names


def _find(patterns: list[str], include_path: str | os.PathLike[str] | None) -> tuple[Any, list[str]]:
    from difflib import get_close_matches

    from lm_eval.tasks import TaskManager

    folder = None if include_path is None else os.path.expanduser(include_path)
    if folder is not None and not os.path.isdir(folder):
        raise NotFoundError(f"include_path {folder!r} is not a folder")
    manager = TaskManager(include_path=folder)
    for pattern in patterns:
        if not manager.match_tasks([pattern]):
            close = ", ".join(get_close_matches(pattern, manager.all_tasks))
            advice = f"the closest are {close}" if close else "`lm_eval ls tasks` lists them"
            raise ArgumentError(f"tasks has {pattern!r}, which is no task; {advice}")
    return manager, manager.match_tasks(patterns)


def _unfused(
    model: str | os.PathLike[str], dtype: Any = None, device: Any = None, max_context: int | None = None, **others: Any
) -> Any:
    for name, value in others.items():
        if value is not None and (name, value) not in [("runtime", "torch"), ("shard", False)]:
            raise UnsupportedError(f"{name} is {value!r}, but unfused attention runs on transformers; leave one out")
    checkpoint, device = Checkpoint.open(model), arguments.device(device)
    if checkpoint.scheme is not None or checkpoint.tokenizer is None:
        raise UnsupportedError("unfused attention runs on transformers, and takes a float model with a tokenizer")
    checkpoint.contents()  # our message for a damaged file, and no pickles
    assert checkpoint.folder is not None

    from lm_eval.models.huggingface import HFLM

    return HFLM(
        str(checkpoint.folder.path.absolute()),  # just the files that were checked, where a name could fetch others
        dtype=arguments.dtype(dtype, checkpoint.dtype, device),
        device=str(device),
        max_length=None if max_context is None else arguments.whole("max_context", max_context),
        attn_implementation="eager",
        trust_remote_code=False,
    )
