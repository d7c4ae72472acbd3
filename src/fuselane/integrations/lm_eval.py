"""fuselane as a model of lm-eval. Run as a module, this is lm-eval's own command, with `--model fuselane` added."""

import os
import random
import warnings
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from fuselane.checkpoint import Tokenizer
from fuselane.checkpoint.folder import Folder
from fuselane.engine import arguments, memory
from fuselane.engine.scoring import Pair, Score
from fuselane.engine.sequence import Sequence, random_key
from fuselane.engine.transcript import Transcript, finish
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.llm import LLM

# Generation options that tasks spell out at the values that change nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}


@register_model("fuselane")
class FuselaneLM(TemplateLM):
    """Texts are split, joined and cut as by lm-eval's `hf` model, so the two give the same numbers.

    Args:
        pretrained: A name on the Hugging Face hub, or a folder.
        batch_size, max_batch_size: The harness passes these to every model. Batches here are sized by their tokens.
        options: Those of `LLM`.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str],
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ):
        super().__init__()
        if batch_size not in (None, 1, "1", "auto") or max_batch_size is not None:
            raise UnsupportedError("batches are sized by their tokens; leave batch_size and max_batch_size out")
        if (tokenizer := Tokenizer.open(Folder.find(pretrained), as_transformers=True)) is None:
            raise UnsupportedError(f"lm-eval needs a tokenizer, and {os.fspath(pretrained)!r} has none")
        self._name, self._tokenizer, self.llm = os.fspath(pretrained), tokenizer, LLM(pretrained, **options)
        self._device, self.max_length = self.llm.device, self.llm.max_context

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.end_token

    @property
    def prefix_token_id(self) -> int:
        if (token := self._tokenizer.empty_context) is None:
            raise UnsupportedError(f"a text with no context needs a BOS or an EOS, and {self._name!r} names neither")
        return token

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        return {"model": self._name, "model_dtype": str(self.llm.dtype), "max_length": self.max_length}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._tokenizer.split([string])[0] if add_special_tokens is False else self._tokenizer.encode(string)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UnsupportedError(f"the chat template {chat_template!r} cannot be chosen; only the default is read")
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._tokenizer.render_chat(chat_history, new_turn=add_generation_prompt)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = [list(get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)) for ids in texts]
        scores = iter(self._score([make_disjoint_window(window) for own in windows for window in own]))
        return [sum(logprob for logprob, _ in islice(scores, len(own))) for own in windows]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """One ragged batch, in which each request has its own options."""
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        transcripts = [self._transcript(ids, request.args[1]) for ids, request in zip(prompts, requests, strict=True)]
        self._warn_if_cut([t.sequence.prompt_length < len(ids) for t, ids in zip(transcripts, prompts, strict=True)])
        finish(self.llm.engine, transcripts)
        return ["".join(transcript.pieces) for transcript in transcripts]

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        # A context of spaces alone has no tokens left, once the harness has moved them to the continuation.
        return self._score([(context or [self.prefix_token_id], rest) for _, context, rest in requests])

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        fitted: list[Pair] = []
        for context, rest in pairs:
            if len(rest) > self.max_length:
                raise ArgumentError(f"a continuation has {len(rest)} tokens, but the context holds {self.max_length}")
            arguments.token_ids("a request", context + rest, self.llm.config.vocab_size)
            fitted.append((tuple(context[len(rest) - self.max_length - 1 :]), tuple(rest)))
        self._warn_if_cut([len(context) + len(rest) > self.max_length + 1 for context, rest in pairs])
        with memory.explained(self.llm.device):
            scores = iter(self.llm.engine.score([pair for pair in fitted if pair[1]]))
        return [next(scores) if rest else Score(0.0, True) for _, rest in fitted]

    def _transcript(self, prompt: list[int], given: dict[str, Any]) -> Transcript:
        options = dict(normalize_gen_kwargs(given))  # which turns do_sample=False into a temperature of 0
        budget = arguments.whole("max_gen_toks", options.pop("max_gen_toks"))
        stops = arguments.stop_strings([stop for stop in options.pop("until") if stop])
        temperature = options.pop("temperature", 1.0 if options["do_sample"] else 0.0)
        sampling = arguments.sampling(temperature, options.pop("top_k", None) or None, options.pop("top_p", None))
        for name, value in options.items():
            if name != "do_sample" and value not in (None, _NEUTRAL.get(name)):
                raise UnsupportedError(
                    f"the generation option {name}={value!r} is not supported; "
                    "use until, max_gen_toks, do_sample, temperature, top_k and top_p"
                )
        if budget >= self.max_length:
            raise ArgumentError(
                f"max_gen_toks is {budget}, which leaves no room for a prompt in a context of {self.max_length} "
                "tokens; lower it, or raise max_context"
            )
        prompt = arguments.token_ids("a prompt", prompt[budget - self.max_length :], self.llm.config.vocab_size)
        if sampling.temperature:  # the harness seeds `random`, and may repeat a request to get another draw
            sampling = sampling._replace(key=random_key(random.getrandbits(64), prompt))
        # Special tokens give no text, so they stop a completion by their ids.
        ends = self.llm.end_tokens | self._tokenizer.special_ids(stops)
        return Transcript(Sequence(prompt, len(prompt) + budget, sampling, ends), self._tokenizer.decoder([]), stops)

    def _warn_if_cut(self, cut: list[bool]) -> None:
        if any(cut):
            message = (
                f"{sum(cut)} of {len(cut)} requests lost their first tokens, to fit a context of {self.max_length}"
            )
            warnings.warn(message, stacklevel=2)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
