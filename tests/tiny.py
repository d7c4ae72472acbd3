"""Tiny random checkpoints of each family, saved as transformers saves real ones. Nothing is downloaded."""

import tokenizers
import torch
import transformers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
BOS, EOS, END_OF_TURN = 256, 257, 258  # ids 0 to 255 are the bytes, in order
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
GEOMETRY = {
    "vocab_size": 264,  # as in real models, a few more than the tokenizer has
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
TRAITS = {"mistral": {"sliding_window": 24}, "qwen3": {"head_dim": 32}}


def save_tiny(folder, family="llama", tokenizer=True, **config_overrides):
    """Save a seeded fp32 model in `folder`, and return it as the reference."""
    config = transformers.AutoConfig.for_model(family, **GEOMETRY | TRAITS.get(family, {}) | config_overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, parameter.shape[1] ** -0.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.3)
            else:
                parameter.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return model


def byte_tokenizer():
    """One token a byte, after a BOS."""
    # The byte-level alphabet: printable Latin-1 stands for itself, and the other bytes for U+0100 onwards.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    core.add_special_tokens(["<s>", "</s>", "<|end|>"])
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
