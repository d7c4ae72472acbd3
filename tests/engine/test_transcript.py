from hypothesis import given, settings
from hypothesis import strategies as st

from fuselane.engine.sequence import Sequence
from fuselane.engine.transcript import Transcript


class Spelling:
    def __init__(self, words):
        self.words = words

    def push(self, token):
        return self.words[token]

    def flush(self):
        return ""


def transcribe(words, stops, end_tokens=frozenset(), at_once=False):
    sequence = Sequence([0], 1 + len(words), end_tokens=end_tokens)
    transcript = Transcript(sequence, Spelling(words), stops)
    for token in range(len(words)):
        sequence.record(token)
        if not at_once:
            transcript.catch_up()
    transcript.catch_up()
    return transcript


def test_no_part_of_a_stop_string_is_released():
    transcript = transcribe(["abc", "DEF", "G", "HI", "J", "k"], ["DEFGHIJ"])
    assert (transcript.pieces, transcript.token_ids, transcript.finish_reason) == (["abc"], [0, 1, 2, 3, 4], "stop")
    assert transcript.sequence.done


def test_held_text_is_released_once_it_is_safe_or_the_end_comes():
    assert transcribe(["aDE", "F", "x", "D"], ["DEFG"]).pieces == ["a", "DEFx", "D"]
    assert transcribe(["aDE", "F", "x"], ["DEFG"], frozenset({1})).pieces == ["a", "DE"]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text("ab", max_size=3), min_size=1),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
    st.booleans(),
)
def test_text_ends_before_the_first_stop_string(words, stops, at_once):
    texts = ["".join(words[:count]) for count in range(1, len(words) + 1)]
    count = next((i + 1 for i, text in enumerate(texts) if any(stop in text for stop in stops)), len(words))
    found = [texts[count - 1].index(stop) for stop in stops if stop in texts[count - 1]]
    transcript = transcribe(words, stops, at_once=at_once)
    assert "".join(transcript.pieces) == texts[count - 1][: min(found, default=None)]
    assert (len(transcript.token_ids), transcript.finish_reason) == (count, "stop" if found else "length")
