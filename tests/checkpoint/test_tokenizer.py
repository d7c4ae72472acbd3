import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from fuselane.checkpoint import Checkpoint, Tokenizer
from fuselane.errors import ArgumentError, ArgumentTypeError, CheckpointError, UnsupportedError
from tests.model.forward import SMOLLM, open_or_skip
from tests.tiny import BOS, END_OF_TURN

CHAT = [{"role": "user", "content": "Héllo"}, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "🚀"}]
ROCKET = list("🚀".encode())
quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@pytest.fixture(scope="module")
def byte_level(pristine):
    return Checkpoint.open(pristine.path).tokenizer


def sentencepiece():
    """As LLaMA 2's: ids 0 to 255 are fallback bytes, and decoding drops the first space."""
    merges = [("▁", "H"), ("▁H", "i"), ("▁", "w"), ("▁w", "e")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", *"▁Hiwe", *map("".join, merges)]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    core.add_special_tokens(["<s>"])
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return Tokenizer(core, {"bos_token": "<s>"}), vocab


def stream(tokenizer, prompt, ids):
    decoder = tokenizer.decoder(prompt)
    return [*map(decoder.push, ids), decoder.flush()]


def assert_like_transformers(tokenizer, name):
    reference = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["Hello, world", "", " two  spaces\r\n", "naïve 日本語 🚀 12345"]
    assert tokenizer.encode_batch(texts) == reference(texts).input_ids
    assert tokenizer.encode_chat(CHAT) == reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ["".join(stream(tokenizer, tokenizer.encode("x"), tokenizer.encode(text))) for text in texts] == texts


def test_it_agrees_with_transformers(byte_level, pristine):
    assert_like_transformers(byte_level, pristine.path)


@pytest.mark.hub
def test_it_agrees_with_transformers_on_a_real_model():
    checkpoint = open_or_skip(SMOLLM)
    assert_like_transformers(checkpoint.tokenizer, checkpoint.folder.path)


def test_there_is_exactly_one_bos(byte_level):
    assert byte_level.encode("a") == byte_level.encode("<s>a") == [BOS, ord("a")]
    assert byte_level.encode_chat(CHAT[:1]) == [BOS, *"user: Héllo".encode(), END_OF_TURN, *b"assistant:"]
    assert byte_level.encode_pair("<s>a", "b") == ([BOS, ord("a")], [ord("b")])


def test_saved_truncation_and_padding_do_not_apply(saved):
    core = tokenizers.Tokenizer.from_file(str(saved.path / "tokenizer.json"))
    core.enable_truncation(3)
    core.enable_padding(length=9)
    core.save(str(saved.path / "tokenizer.json"))
    assert Checkpoint.open(saved.path).tokenizer.encode("abcde") == [BOS, *b"abcde"]


def test_pairs_split_the_joined_text(saved):
    tokenizer, vocab = sentencepiece()
    assert (
        tokenizer.encode_pair("Hi", " we")
        == tokenizer.encode_pair("Hi ", "we")
        == ([BOS, vocab["▁Hi"]], [vocab["▁we"]])
    )
    assert tokenizer.encode_pair("Hi w", "e") == ([BOS, vocab["▁Hi"]], [vocab["▁we"]])
    assert tokenizer.encode_pair("", "we") == ([BOS], [vocab["▁we"]])
    assert tokenizer.encode_pair("Hi ", "")[1] == []
    saved.edit("tokenizer.json", post_processor=None)
    assert Checkpoint.open(saved.path).tokenizer.encode_pair("", "a") == ([BOS], [ord("a")])


def test_a_character_is_held_until_it_is_whole(byte_level):
    for tokenizer in byte_level, sentencepiece()[0]:
        assert stream(tokenizer, tokenizer.encode("🚀🚀"), ROCKET * 2) == ["", "", "", "🚀", "", "", "", "🚀", ""]
        assert stream(tokenizer, [BOS], ROCKET[:1]) == ["", "\N{REPLACEMENT CHARACTER}"]


def test_the_first_token_keeps_its_space_unless_it_opens_the_text():
    tokenizer, vocab = sentencepiece()
    ids = [vocab["▁Hi"], BOS, vocab["▁"], vocab["▁we"]]
    assert stream(tokenizer, tokenizer.encode("🚀"), ids) == [" Hi", "", " ", " we", ""]
    assert stream(tokenizer, [BOS], ids) == ["Hi", "", " ", " we", ""]


@quick
@given(st.lists(st.integers(0, 263).map(lambda token: [token]) | st.sampled_from([ROCKET, [0xF0] * 7])))
def test_streamed_text_is_the_whole_decoding(byte_level, runs):
    ids = [token for run in runs for token in run]
    expected = bytes(token for token in ids if token < 256).decode(errors="replace")
    assert "".join(stream(byte_level, [BOS, 97], ids)) == expected


def test_endless_broken_bytes_are_not_held_back(byte_level):
    assert len(stream(byte_level, [BOS], [0xFF] * 1000)[-1]) <= 8


def test_templates_are_found_in_the_tokenizer_config(saved):
    (saved.path / "chat_template.jinja").unlink()
    with pytest.raises(UnsupportedError, match="no chat template"):
        Checkpoint.open(saved.path).tokenizer.encode_chat(CHAT)
    named = [{"name": "tool_use", "template": "t"}, {"name": "default", "template": "{{ bos_token }}d"}]
    for template in named, named[1]["template"], {entry["name"]: entry["template"] for entry in named}:
        saved.edit("tokenizer_config.json", chat_template=template, bos_token={"content": "<s>"})
        assert Checkpoint.open(saved.path).tokenizer.encode_chat(CHAT) == [BOS, ord("d")]
    for template in 5, ["d"], {"default": 5}:
        saved.edit("tokenizer_config.json", chat_template=template)
        with pytest.raises(CheckpointError, match="chat_template must be text"):
            Checkpoint.open(saved.path)


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", ArgumentError, "alternate"),
        ("{{ 'a'.index('b') }}", ArgumentError, "substring not found"),
        ("{% if", CheckpointError, "line 1"),
    ],
)
def test_a_templates_failure_is_passed_on(saved, template, error, message):
    (saved.path / "chat_template.jinja").write_text(template)
    with pytest.raises(error, match=message):
        Checkpoint.open(saved.path).tokenizer.encode_chat(CHAT)


def test_a_checkpoint_may_have_no_tokenizer(saved):
    (saved.path / "tokenizer.json").unlink()
    assert Checkpoint.open(saved.path).tokenizer is None


def test_vocab_and_merges_are_converted(saved):
    tokenizers.Tokenizer.from_file(str(saved.path / "tokenizer.json")).model.save(str(saved.path))
    (saved.path / "tokenizer.json").unlink()
    saved.edit("tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert Checkpoint.open(saved.path).tokenizer.encode("a é") == list("a é".encode())


def test_bad_input_is_refused(byte_level):
    with pytest.raises(ArgumentTypeError, match="bytes"):
        byte_level.encode(b"a")
    with pytest.raises(ArgumentError, match="character 1"):
        byte_level.encode("a\udc80")
    for conversation in [], "hello", CHAT[0], [{"role": "user"}], [{"content": "a"}]:
        with pytest.raises(ArgumentError, match="list of messages"):
            byte_level.encode_chat(conversation)
