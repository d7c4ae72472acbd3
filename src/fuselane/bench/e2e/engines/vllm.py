"""vLLM's offline engine, at its defaults less the prefix cache. Its core runs in a further process."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fuselane.bench.e2e.engines.base import Engine, Footprint, Setup, Tick
from fuselane.bench.rows import Row, name_of, version
from fuselane.errors import UnsupportedError
from fuselane.model.batch import KVCache

_SETTINGS = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would build kernels on first use, and serves only top-k and top-p
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # its processes all run on this machine
    "VLLM_LOGGING_LEVEL": "WARNING",
}
# With no stored tensors to look at, vLLM quantizes only the modules that are listed.
_MODULES = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


class VLLM(Engine):
    """`kernel` forces one of its INT4 kernels."""

    can_be_checked = False  # its random weights are so small that every token nearly ties, and it gives out no logits

    def __init__(self, setup: Setup, kernel: str = "auto"):
        options = _options(setup)
        os.environ.update(_SETTINGS | dict(os.environ) | _only(setup.device))
        import vllm  # type: ignore[import-not-found]

        self.setup, self._vllm = setup, vllm
        self.llm = vllm.LLM(**options, linear_backend=kernel, worker_extension_cls=f"{__name__}.Inspection")
        self._facts = self.llm.collective_rpc("fuselane_inspect")[0]
        if setup.weight_format == "int4" and not self._facts["is_packed"]:
            self.close()
            raise UnsupportedError("vLLM was asked for INT4, and loaded float weights")

    def generate(
        self, prompts: list[list[int]], new_tokens: Sequence[int], temperature: float, tick: Tick
    ) -> list[list[int]]:
        """The loop of `vllm.LLM.generate`, which itself reports only finished requests."""
        engine, deltas = self.llm.llm_engine, self._vllm.sampling_params.RequestOutputKind.DELTA
        shared = {"temperature": temperature, "ignore_eos": True, "detokenize": False, "output_kind": deltas}
        for i, (prompt, count) in enumerate(zip(prompts, new_tokens, strict=True)):
            engine.add_request(
                str(i), {"prompt_token_ids": prompt}, self._vllm.SamplingParams(max_tokens=count, **shared)
            )
        completions: list[list[int]] = [[] for _ in prompts]
        while engine.has_unfinished_requests():
            news = [
                (int(output.request_id), token) for output in engine.step() for token in output.outputs[0].token_ids
            ]
            tick([request for request, _ in news])
            for request, token in news:
                completions[request].append(token)
        return completions

    def details(self) -> Row:
        facts = self._facts
        packages = ["vllm", *["humming-kernels"] * ("Humming" in facts["products"])]
        versions = ", ".join(f"{name} {version(name)}" for name in packages)
        row = {"weights": self.setup.weight_format, "backend": facts["attention"], "version": versions}
        return row | {"products": facts["products"]}

    def footprint(self) -> Footprint:
        nbytes = self._facts["weight_bytes"]
        return Footprint(nbytes, nbytes - self.setup.embedding_bytes(), self._facts["cache_bytes"])

    def sampling_seconds(self, batch: int, temperature: float) -> None:
        """Its sampler cannot be called apart from a step."""

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()


class Inspection:
    """vLLM mixes this into its worker, which holds the model."""

    def fuselane_inspect(self: Any) -> Row:
        model, attention, products = self.get_model(), set(), set()
        for name, module in model.named_modules():
            if hasattr(module, "attn_backend") and hasattr(module, "impl"):
                flash_version = getattr(module.impl, "vllm_flash_attn_version", None)
                attention.add(f"{module.attn_backend.get_name().lower()} {flash_version or ''}".strip())
            elif name.endswith("_proj"):
                method = getattr(module, "scheme", None) or module.quant_method
                products.add(type(getattr(method, "kernel", method)).__name__)
        storages = [tensor.untyped_storage() for tensor in self.model_runner.kv_caches]
        return {
            "attention": ", ".join(sorted(attention)),
            "products": ", ".join(sorted(products)),
            "is_packed": products != {"UnquantizedLinearMethod"},
            "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
            "cache_bytes": sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()),
        }


def _options(setup: Setup) -> Row:
    if setup.device.type != "cuda":
        raise UnsupportedError(f"vLLM is run only on a GPU, and the device is {setup.device}")
    options = {"dtype": name_of(setup.dtype), "seed": setup.seed, "max_model_len": setup.longest}
    options |= {"skip_tokenizer_init": True, "enable_prefix_caching": False, "generation_config": "vllm"}
    options |= {"trust_remote_code": False, "quantization": "fp8" if setup.weights == "fp8" else None}
    if setup.cache_tokens is not None:  # its share of the card is then only checked to be free
        cache = setup.cache_tokens * KVCache.bytes_per_token(setup.checkpoint.config, setup.dtype)
        options |= {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.01}
    if (folder := setup.checkpoint.folder) is not None:
        if setup.weights == "int4" and setup.checkpoint.format(None) != "int4":
            raise UnsupportedError("vLLM reads INT4 only as stored; give an INT4 model, or use vllm:stored")
        return options | {"model": str(folder.path)}
    config = setup.random_config()
    if setup.weights == "int4":
        config["quantization_config"] = _GPTQ | {"modules_in_block_to_quantize": [_MODULES]}
    Path(setup.scratch, "config.json").write_text(json.dumps(config), encoding="utf-8")
    return options | {"model": setup.scratch, "load_format": "dummy"}


def _only(gpu: torch.device) -> dict[str, str]:
    """vLLM takes the first GPU that it sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[gpu.index] if visible else str(gpu.index)}
