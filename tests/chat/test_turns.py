from hypothesis import given, settings
from hypothesis import strategies as st

from agentr.chat.messages import Call, Conversation, Message
from agentr.chat.replies import OVERFLOW
from agentr.chat.turns import Prompts, Turn, conversation

OPENINGS = [Conversation((Message("user", text),)) for text in ("Go.", "Start again.")]
TURNS = st.builds(
    Turn,
    reply=st.sampled_from("abc"),
    action=st.sampled_from(["go", None, OVERFLOW]),
    observation=st.sampled_from("xy"),
    calls=st.sampled_from([(), (Call("look", {}),)]),
    prompt=st.sampled_from([None, None, Conversation((Message("user", "A summary."),))]),
)
CHANGES = st.tuples(st.sampled_from([0, 0, 0, 1]), st.sampled_from([0, 0, 0, 1, 2]), st.lists(TURNS, max_size=2))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(CHANGES, min_size=2, max_size=6))
def test_a_prompt_that_is_extended_equals_one_written_anew_however_the_episode_changes(changes):
    prompts, turns = Prompts(), []
    for opening, taken_back, added in changes:
        turns[max(0, len(turns) - taken_back) :] = added
        anew = (turns and turns[-1].prompt) or conversation(OPENINGS[opening], turns)
        assert prompts.after(OPENINGS[opening], turns) == anew
