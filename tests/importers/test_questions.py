from collections import Counter

import pytest

from agentr.envs.builtin.qa.questions import Hop, Passage, read_question


@pytest.mark.parametrize(
    "answers",
    [
        {"golden_answers": ["the Wend", "River Wend"]},
        {"golden_answers": "['the Wend', 'River Wend']"},
        {"answer": ["the Wend", "River Wend", "the Wend"]},
        {"answers": {"text": ["the Wend", "River Wend"], "answer_start": [0, 4]}},
    ],
)
def test_every_listed_answer_counts(answers):
    question = read_question({"id": "q0", "question": "Which river?", "metadata": None} | answers, Counter())
    assert (question.id, question.answers, question.passages) == ("q0", ("the Wend", "River Wend"), ())


def test_flashrags_metadata_gives_the_paragraphs():
    context = {"title": ["Wend"], "sentences": [["A river.", "It is short."]]}
    metadata = {"context": context, "supporting_facts": {"title": ["Wend"], "sent_id": [0]}}
    question = read_question({"question": "Which?", "golden_answers": ["Wend"], "metadata": metadata}, Counter())
    assert (question.passages, question.hops) == ((Passage("Wend", "A river. It is short."),), (Hop("Wend"),))
