"""Text to token ids and back, on the tokenizers library. Only chat templates need transformers."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

import tokenizers

from fuselane.checkpoint.folder import Folder, read_text
from fuselane.errors import ArgumentError, ArgumentTypeError, CheckpointError, UnsupportedError

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to


class Tokenizer:
    def __init__(self, core: tokenizers.Tokenizer, names: Mapping[str, str], chat_template: str | None = None):
        """`names` gives the text of bos_token, eos_token and the like."""
        core.no_padding()  # either may have been left on by whoever saved it
        core.no_truncation()
        self._core, self._names, self.chat_template = core, names, chat_template
        self._special = {token for token, added in core.get_added_tokens_decoder().items() if added.special}
        # What the tokenizer puts before a text is kept. What it puts after is not: a prompt is to be continued.
        sample = core.encode("a")
        self._start = sample.ids[: sum(takewhile(bool, sample.special_tokens_mask))]
        self._word = next(([token] for token in range(core.get_vocab_size()) if core.decode([token]).isalnum()), [])
        self.end_token, start = self._named("eos_token"), self._named("bos_token")
        self.empty_context = self.end_token if start is None else start  # the token that stands for one

    @classmethod
    def open(cls, folder: Folder, as_transformers: bool = False) -> "Tokenizer | None":
        """transformers rebuilds some tokenizers by their class's rules, and then splits a few texts otherwise."""
        if (core := _read_core(folder, as_transformers)) is None:
            return None
        settings = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
        tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
        names = {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}
        return cls(core, names, _read_template(folder, settings.get("chat_template")))

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text after the model's BOS, if it has one and the text does not bring its own."""
        return [ids if ids[: len(self._start)] == self._start else self._start + ids for ids in self.split(texts)]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A conversation, up to where the assistant's next turn begins. The template supplies any BOS."""
        return self.split([self.render_chat(messages)])[0]

    def render_chat(self, messages: Sequence[Mapping[str, Any]], new_turn: bool = True) -> str:
        """Without `new_turn`, the last message is left open to be continued."""
        if not self.chat_template:
            raise UnsupportedError(
                "this model has no chat template; give it plain prompts, or use its instruct version"
            )
        if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
            example = [{"role": "user", "content": "Hello"}]
            raise ArgumentError(f"a conversation is a list of messages such as {example}, not {messages!r:.200}")

        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template  # sandboxed

        try:
            texts, _ = render_jinja_template(
                [list(messages)],
                chat_template=self.chat_template,
                add_generation_prompt=new_turn,
                continue_final_message=not new_turn,
                **self._names,
            )
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the model's chat template is broken at line {error.lineno}: {error}") from error
        except Exception as error:  # a template is a program, and may raise anything
            raise ArgumentError(f"the model's chat template refused the conversation: {error}") from error
        return texts[0]

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The tokens of the joined text, in two parts.

        Spaces that end the context, and a token that spans the join, go to the continuation.
        Where that leaves no context, BOS or else EOS stands for it.
        """
        _check_texts([context, continuation])
        alone, joined = self.encode_batch([context.rstrip(), context + continuation])
        shared = sum(takewhile(bool, map(eq, alone, joined))) if continuation else len(joined)
        stand_in = [] if self.empty_context is None else [self.empty_context]
        return joined[:shared] or stand_in, joined[shared:]

    def decoder(self, prompt_ids: Sequence[int]) -> "Decoder":
        """For the tokens that follow a prompt."""
        return Decoder(self._core, self._special, self._word, opening=self._special.issuperset(prompt_ids))

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Of those texts that are special tokens."""
        return self._special.intersection(map(self._core.token_to_id, texts))

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's own tokens, with no BOS added."""
        _check_texts(texts)
        return [encoding.ids for encoding in self._core.encode_batch_fast(list(texts), add_special_tokens=False)]

    def _named(self, name: str) -> int | None:
        return self._core.token_to_id(self._names[name]) if name in self._names else None


class Decoder:
    """Turns tokens into text as they come, holding back part of a character. Special tokens give no text."""

    def __init__(self, core: tokenizers.Tokenizer, special: set[int], word: list[int], opening: bool):
        self._core, self._special, self._word = core, special, word
        self._opening = opening  # no text has come before
        self._held: list[int] = []

    def push(self, token_id: int) -> str:
        if token_id in self._special or self._core.id_to_token(token_id) is None:
            return ""
        self._held.append(token_id)
        text = self._decode(self._held)
        if not text.endswith(_UNFINISHED):
            self._held, self._opening = [], False
            return text
        if len(self._held) > 8:  # probably not UTF-8 at all: only the last three bytes can still begin a character
            settled, last = self._decode(self._held[:-3]), self._held[-3:]
            if settled + self._decode(last) == text:
                self._held, self._opening = last, False
                return settled
        return ""

    def flush(self) -> str:
        """Whatever is still held back."""
        held, self._held = self._held, []
        return self._decode(held)

    def _decode(self, ids: list[int]) -> str:
        # SentencePiece drops the space that opens a text. Behind a word, any word, it keeps it.
        lead = [] if self._opening else self._word
        return self._core.decode(lead + ids).removeprefix(self._core.decode(lead))


def _read_core(folder: Folder, as_transformers: bool) -> tokenizers.Tokenizer | None:
    file = folder.path / "tokenizer.json"
    if os.path.lexists(file) and not as_transformers:
        text = read_text(file)
        try:
            return tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{file} is not a valid tokenizer: {error}") from error
    if not any((folder.path / name).exists() for name in (file.name, "tokenizer.model", "vocab.json")):
        return None

    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False).backend_tokenizer
    except Exception as error:
        failure = "was refused by transformers" if file.exists() else "is missing, and the older files did not convert"
        raise CheckpointError(f"{file} {failure}: {error}") from error


def _read_template(folder: Folder, listed: Any) -> str | None:
    """Its own file wins over tokenizer_config.json, which holds one template or several by name."""
    if (file := folder.path / "chat_template.jinja").exists():
        return read_text(file)
    if isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed):
        listed = {str(entry.get("name")): entry.get("template") for entry in listed}
    template = listed.get("default") if isinstance(listed, dict) else listed
    if not isinstance(template, str | None):
        raise CheckpointError(f"tokenizer_config.json: chat_template must be text or named texts, not {listed!r:.80}")
    return template


def _is_message(message: Any) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str) or "tool_calls" in message


def _check_texts(texts: Sequence[str]) -> None:
    for text in texts:
        if not isinstance(text, str):
            raise ArgumentTypeError(f"text must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"text must be valid Unicode, but character {error.start} is a surrogate") from None
