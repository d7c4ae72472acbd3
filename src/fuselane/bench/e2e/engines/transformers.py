"""transformers, through its `generate`: one batch, padded on the left, which runs until its longest request ends."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuselane.bench.e2e.engines.base import Engine, Footprint, Setup, Tick
from fuselane.bench.rows import Row, name_of, version
from fuselane.errors import UnsupportedError
from fuselane.extras import require


class Transformers(Engine):
    """`flash` takes the flash-attn package if it can run, and else holds SDPA to torch's own flash kernel."""

    def __init__(self, setup: Setup, compiled: bool = False, flash: bool = False):
        transformers.utils.logging.disable_progress_bar()
        has_package = flash and setup.device.type == "cuda" and transformers.utils.is_flash_attn_2_available()
        self.setup, self._compiled, self._holds_sdpa = setup, compiled, flash and not has_package
        self._kernels: Any = partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION) if self._holds_sdpa else nullcontext
        self.model = _load(setup, "flash_attention_2" if has_package else "sdpa")
        self.model.generation_config = transformers.GenerationConfig()  # drops the checkpoint's end tokens and sampling
        self.precision = torch.int8 if setup.weights == "int8" else setup.dtype
        self._compilation: Row = {}

    def prepare(self, batch: int, length: int) -> None:
        """transformers compiles the decode step if the cache is static."""
        if self._compiled:
            torch.compiler.reset()  # or after a few shapes it would give up, and run uncompiled
            config = transformers.CompileConfig()
            config._compile_all_devices = True
            cache = transformers.StaticCache(self.model.config, max_cache_len=length)
            self._compilation = {"compile_config": config, "past_key_values": cache}

    def generate(
        self, prompts: list[list[int]], new_tokens: Sequence[int], temperature: float, tick: Tick
    ) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        options: Row = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        options |= {"attention_mask": (ids >= 0).long(), "max_new_tokens": max(new_tokens), "streamer": _Streamer(tick)}
        if self._compiled:
            self._compilation["past_key_values"].reset()
        with self._kernels():
            rows = self.model.generate(ids.clamp(min=0), **options, **self._compilation)
        if self._compiled and max(new_tokens) > 1 and not hasattr(self.model, "_compiled_call"):
            raise UnsupportedError("transformers did not compile this model; use the engine transformers")
        return [row[width : width + count] for row, count in zip(rows.tolist(), new_tokens, strict=True)]

    def details(self) -> Row:
        backend = self.model.config._attn_implementation + " flash" * self._holds_sdpa
        packages = ["transformers", *["bitsandbytes"] * bool(self.setup.weights), *["flash-attn"] * ("2" in backend)]
        versions = ", ".join(f"{name} {version(name)}" for name in packages)
        is_packed = any(map(_is_packed, self.model.parameters()))  # it unpacks some stored formats
        return {
            "weights": self.setup.weight_format if is_packed else name_of(self.model.dtype),
            "backend": backend,
            "version": versions,
        }

    def footprint(self) -> Footprint:
        """A state dict has bitsandbytes' scales too. Tied tensors count once."""
        tensors = [value for value in self.model.state_dict().values() if isinstance(value, Tensor)]
        nbytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
        return Footprint(nbytes, nbytes - self.setup.embedding_bytes())

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        ids = torch.tensor([token_ids], device=self.model.device)
        return self.model(ids, use_cache=False, logits_to_keep=last).logits[0].float()


class _Streamer:
    def __init__(self, tick: Tick):
        self._tick = tick

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim == 1:  # the prompts come first, as a matrix
            self._tick(range(len(tokens)))

    def end(self) -> None:
        pass


def _load(setup: Setup, attention: str) -> Any:
    options: Row = {"dtype": setup.dtype, "attn_implementation": attention}
    if setup.weights is not None:
        options |= {"quantization_config": _bitsandbytes(setup), "device_map": {"": setup.device}}
    if (folder := setup.checkpoint.folder) is not None:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder.path, trust_remote_code=False, **options)
    else:
        config = transformers.AutoConfig.for_model(**setup.random_config())
        with setup.device:
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=setup.dtype, attn_implementation=attention
            )
        if setup.weights is not None:  # it quantizes only while it loads
            model = type(model).from_pretrained(None, config=config, state_dict=model.state_dict(), **options)
    return (model if setup.weights else model.to(setup.device)).eval()


def _is_packed(parameter: Tensor) -> bool:
    """FP8 counts as floating point, and bitsandbytes may store its codes as any type."""
    return not parameter.is_floating_point() or parameter.itemsize == 1 or hasattr(parameter, "quant_state")


def _bitsandbytes(setup: Setup) -> Any:
    if setup.checkpoint.scheme is not None:
        raise UnsupportedError("this model is already quantized; use transformers:stored")
    require("bench", f"transformers in {setup.weights}", "accelerate", "bitsandbytes")
    if setup.weights == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=setup.dtype
    )
