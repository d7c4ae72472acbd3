"""Text in, text out."""

import os
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fuselane import ranks
from fuselane.checkpoint import Checkpoint
from fuselane.engine import arguments, memory
from fuselane.engine.engine import Engine
from fuselane.engine.prompts import Conversation, Encoder, is_conversation
from fuselane.engine.runner import TorchRunner
from fuselane.engine.scoring import Score
from fuselane.engine.sequence import Sequence as Request
from fuselane.engine.sequence import random_key
from fuselane.engine.sharded import ShardedRunner
from fuselane.engine.transcript import FinishReason, Transcript, finish, follow
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.model.cpu import pack_weights
from fuselane.model.screen import Screen
from fuselane.model.shard import WHOLE, Shard
from fuselane.onnx import require_extra
from fuselane.onnx.folder import Export, is_export
from fuselane.progress import progress
from fuselane.quantize import llama as fp8

Prompt = str | Sequence[int]
_Sizes = tuple[int | None, int | None]  # max_context and cache_tokens


@dataclass(frozen=True, slots=True)
class Completion:
    text: str  # without the end token or stop string; empty if the model has no tokenizer
    token_ids: list[int]  # the new tokens, up to and including the one that ended them
    finish_reason: FinishReason  # "stop" at an end token or stop string, "length" at a limit


class LLM:
    """A LLaMA-family model, ready to run. It can be shared among threads, and stays usable after an interrupt.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        weights: "int4", "nf4" or "fp8" quantizes while loading. None runs the checkpoint as stored.
        kv_cache: "fp8" keeps keys and values in a byte each.
        attention: "fp8" also rounds queries and probabilities to FP8. It implies an FP8 cache.
        scales: For FP8: a file from `fuselane calibrate`, or a QUANT_CONFIG file. The default is that variable's.
        dtype: "float32", "bfloat16" or "float16". The default is float32 on a CPU, and 16 bits on a GPU.
        device: The default is the current GPU, if there is one.
        runtime: "onnx" is the faster on a CPU. It takes an exported folder, or exports the model once and keeps that.
        max_context: The most tokens of a prompt and its completion. The default is the model's, if memory allows.
        cache_tokens: The most tokens of all running sequences. The default takes a share of free memory.
        shard: Split the model among the ranks of torch.distributed, which must then all make the same calls, from one
            thread. The default does so under torchrun, unless the script has set up torch.distributed itself.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint,
        *,
        weights: str | None = None,
        kv_cache: str | None = None,
        attention: str | None = None,
        scales: str | os.PathLike[str] | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        runtime: str = "torch",
        max_context: int | None = None,
        cache_tokens: int | None = None,
        shard: bool | None = None,
    ):
        max_context = None if max_context is None else arguments.whole("max_context", max_context)
        cache_tokens = None if cache_tokens is None else arguments.whole("cache_tokens", cache_tokens)
        if runtime not in ("torch", "onnx"):
            raise ArgumentError(f"runtime is {runtime!r}; use 'torch' or 'onnx'")
        self.runtime = runtime
        self._fp8 = fp8.Request.parse(kv_cache, attention, scales, runtime)
        self.kv_cache, self.attention = kv_cache or attention, attention
        if (sharded := ranks.wanted(shard)) and runtime == "onnx":
            raise UnsupportedError("runtime 'onnx' cannot be split among ranks; use 'torch', or shard=False")
        self._ranks = ranks.join(arguments.device(device)) if sharded else None
        self.shard = WHOLE if self._ranks is None else Shard(self._ranks.rank, self._ranks.count, self._ranks)
        start = self._start_onnx if runtime == "onnx" else self._start_torch
        self.engine = start(model, weights, dtype, device, (max_context, cache_tokens))
        self.max_context, self.cache_tokens = self.engine.limits.max_context, self.engine.limits.cache_tokens
        self._encoder = Encoder(self.config, self.tokenizer, self.max_context)

    def _start_torch(self, model: Any, weights: str | None, dtype: Any, device: Any, sizes: _Sizes) -> Engine:
        if is_export(model):
            raise ArgumentError(f"model {str(model)!r} is an ONNX export; use runtime='onnx' (--runtime onnx)")
        self.device = arguments.device(device)
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
        self.config, self.tokenizer, self.end_tokens = checkpoint.config, checkpoint.tokenizer, checkpoint.end_tokens
        self.weights, self.dtype = weights, arguments.dtype(dtype, checkpoint.dtype, self.device)
        self._agree(checkpoint, sizes)
        own = self.shard.config(self.config)
        self.weight_bytes = checkpoint.weight_bytes(weights, self.dtype, self.shard)
        quantized = checkpoint.format(weights) is not None
        forms = [] if self._fp8 is None else self._fp8.forms(checkpoint, self.device)
        limits = memory.plan_limits(
            own, self.weight_bytes, self.dtype, self.device, *sizes, quantized=quantized, forms=forms, ranks=self._ranks
        )
        with memory.explained(self.device):
            self.model = pack_weights(checkpoint.load(weights, self.dtype, self.device, limits.max_context, self.shard))
            torch.cuda.empty_cache()  # what rounding needed would stay reserved
            if forms:
                fp8.swap(self.model, forms)
            size = Screen.bytes_for(self.model.head)
            screened = size is not None and memory.can_spare(size, own, limits, self.dtype, self.device, forms)
            parts = self.model, limits, Screen(self.model.head) if screened else None
            return Engine(TorchRunner(*parts) if self._ranks is None else ShardedRunner(*parts, self._ranks), limits)

    def _agree(self, checkpoint: Checkpoint, sizes: _Sizes) -> None:
        """Shards of different models would add up to nonsense. Paths may differ by machine, so content counts."""
        if self._ranks is None:
            return
        for name in "weights", "dtype", "kv_cache", "attention":
            self._ranks.agree(name, getattr(self, name))
        self._ranks.agree("max_context or cache_tokens", sizes)
        self._ranks.agree("model", (checkpoint.config, fp8.identity(checkpoint)))

    def _start_onnx(self, model: Any, weights: str | None, dtype: Any, device: Any, sizes: _Sizes) -> Engine:
        require_extra()
        from fuselane.onnx import exporter, options, runner

        source: Checkpoint | Export
        if is_export(model):
            source = export = Export.open(model)
            self.dtype, self.device = options.placement(export.dtype if dtype is None else dtype, device)
            options.check_fixed(export, weights, self.dtype)
        else:
            source = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
            self.dtype, self.device = options.placement(dtype, device)
            memory.check_limits(source.config, *sizes)  # a slip should not wait for the export
            export = exporter.cached_export(source, weights, self.dtype)
        self.config, self.tokenizer, self.end_tokens = source.config, source.tokenizer, source.end_tokens
        self.weights, self.weight_bytes = export.weights, export.weight_bytes
        limits = memory.plan_limits(self.config, self.weight_bytes, self.dtype, self.device, *sizes, paged=False)
        return Engine(runner.OnnxRunner(export, limits, self.device), limits)

    @classmethod
    def random(cls, model: str | os.PathLike[str] | Mapping[str, Any], **options: Any) -> Self:
        """Random weights and no tokenizer, for timing. `model` is a preset, such as "llama-3-8b", or a config.json."""
        return cls(Checkpoint.random(model), **options)

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        *,
        max_new_tokens: int | Sequence[int] = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> list[Completion]:
        """A completion for each prompt, in order. Every prompt is checked before any is run.

        Args:
            prompts: Each is text or a list of token ids. A lone prompt counts as a list of one.
            max_new_tokens: One number, or one a prompt. A completion that the context cuts shorter gives a warning.
            temperature: 0 is greedy.
            top_k: Draw from the k likeliest tokens.
            top_p: Then draw from the fewest likeliest tokens whose probabilities add up to p.
            seed: One number, or one a prompt. The same seed and prompt make the same draws, in any batch.
            stop: Strings that end a completion, and are left out of its text.
            ignore_eos: Carry on past every end token.
        """
        transcripts = self._prepare(prompts, max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos)
        return self._complete(transcripts, max_new_tokens)

    def chat(
        self,
        conversations: Iterable[Conversation] | Conversation,
        *,
        max_new_tokens: int | Sequence[int] = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> list[Completion]:
        """The assistant's next turn in each conversation: a list of messages with a "role" and a "content".

        A lone conversation counts as a list of one. The options are those of `generate`. Unlike it, this starts on
        the keys and values that earlier turns left in the cache.
        """
        listed = arguments.items("conversations", conversations, "a list of conversations, each a list of messages")
        prompts = [self.chat_prompt(each) for each in ([listed] if is_conversation(listed) else listed)]
        options = max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos
        return self._complete(self._prepare(prompts, *options, reuse=True), max_new_tokens)

    def chat_prompt(self, conversation: Conversation) -> list[int]:
        """The prompt that `chat` would run, for `generate` or `score`."""
        return self._encoder.tokenizer_for("chat").encode_chat(conversation)

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> Generator[Any, None, None]:
        """The text that `generate` or `chat` would give, in pieces as it comes; token ids, if there is no tokenizer."""
        options = max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos
        if is_conversation(prompt):
            [transcript] = self._prepare([self.chat_prompt(prompt)], *options, reuse=True)
        else:
            [transcript] = self._prepare([prompt], *options)
        output: list[Any] = transcript.token_ids if self.tokenizer is None else transcript.pieces

        def pieces() -> Generator[Any, None, None]:
            sent = 0
            with closing(follow(self.engine, [transcript])) as steps:
                for _ in steps:
                    yield from output[sent:]
                    sent = len(output)
            self._warn_if_cut([transcript], max_new_tokens, stacklevel=3)

        return pieces()

    def logits(self, token_id_lists: Iterable[Prompt] | Prompt) -> list[Tensor]:
        """For each prompt, fp32 logits [length, vocabulary] on the model's device. Row i predicts token i + 1."""
        texts = self._encoder.prompts("token_id_lists", token_id_lists, self.max_context)
        lengths, vocab = [len(text) for text in texts], self.config.vocab_size
        memory.require(sum(lengths) * vocab * 4, self.device, "the logits", "ask for fewer at a time, or use score")
        with memory.explained(self.device), progress("Reading", sum(lengths)) as advance:
            result = torch.empty(sum(lengths), vocab, dtype=torch.float32, device=self.device)

            def read(rows: slice, logits: Tensor) -> None:
                result[rows] = logits
                advance(len(logits))

            self.engine.read_logits(texts, read)
        return list(result.split(lengths))

    def score(self, context_continuation_pairs: Iterable[tuple[Prompt, Prompt]]) -> list[Score]:
        """How likely each continuation is after its context. A pair is two texts, or two lists of token ids."""
        listed = arguments.items("pairs", context_continuation_pairs, "a list of (context, continuation) pairs")
        pairs = [self._encoder.pair(f"pairs[{i}]", pair) for i, pair in enumerate(listed)]
        with memory.explained(self.device):
            return self.engine.score(pairs)

    def _prepare(
        self,
        prompts: Any,
        max_new_tokens: Any,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        seed: Any,
        stop: Any,
        ignore_eos: Any,
        reuse: bool = False,
    ) -> list[Transcript]:
        sampling = arguments.sampling(temperature, top_k, top_p)
        end_tokens = frozenset() if arguments.flag("ignore_eos", ignore_eos) else self.end_tokens
        if stops := arguments.stop_strings(stop):
            end_tokens |= self._encoder.tokenizer_for("stop").special_ids(stops)  # they give no text to match
        texts = self._encoder.prompts("prompts", prompts, self.max_context - 1)
        budgets = arguments.each("max_new_tokens", max_new_tokens, len(texts))
        seeds = arguments.each("seed", seed, len(texts))
        if self._ranks is not None and sampling.temperature:  # left to themselves, ranks would draw differently
            shared = self._ranks.random()
            seeds = [shared + i if number is None else number for i, number in enumerate(seeds)]
        transcripts = []
        for ids, budget, number in zip(texts, budgets, seeds, strict=True):
            limit = min(len(ids) + arguments.whole("max_new_tokens", budget), self.max_context)
            number = None if number is None else arguments.whole("seed", number, None)
            keyed = sampling._replace(key=random_key(number, ids)) if sampling.temperature else sampling
            decoder = None if self.tokenizer is None else self.tokenizer.decoder(ids)
            transcripts.append(Transcript(Request(ids, limit, keyed, end_tokens, reuse), decoder, stops))
        return transcripts

    def _complete(self, transcripts: list[Transcript], max_new_tokens: Any) -> list[Completion]:
        finish(self.engine, transcripts)
        self._warn_if_cut(transcripts, max_new_tokens, stacklevel=4)
        return [Completion("".join(t.pieces), t.token_ids, t.finish_reason or "length") for t in transcripts]

    def _warn_if_cut(self, transcripts: list[Transcript], max_new_tokens: Any, stacklevel: int) -> None:
        budgets = zip(transcripts, arguments.each("max_new_tokens", max_new_tokens, len(transcripts)), strict=True)
        if cut := sum(t.finish_reason == "length" and len(t.token_ids) < budget for t, budget in budgets):
            message = f"{cut} of {len(transcripts)} completions ended short of max_new_tokens"
            warnings.warn(f"{message}: {self._encoder.describe_context()}", stacklevel=stacklevel)
