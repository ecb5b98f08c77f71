"""Templates that quote a conversation between delimiters, as those of moderation models do."""

import pytest

from special_token_guard.models.selection import select_control_tokens
from special_token_guard.models.templates.jinja import CONTENT
from special_token_guard.models.vocabulary import Vocabulary

TRANSCRIPT = (
    "{% for m in messages %}{% if m.role == 'user' %}{% set role = 'User' %}{% else %}"
    "{% set role = 'Agent' %}{% endif %}{{ role }}: {{ m.content }}\n\n{% endfor %}"
)
RENDERED_TRANSCRIPT = f"User: {CONTENT}\n\nAgent: {CONTENT}\n\n"


def read_markers(text, source="templates"):
    """Return the markers of a template or rendered prompt that has `text` in a user turn."""
    prompt = f"<|im_start|>user\nTask: rate this.\n{text}\nAnswer: yes or no.<|im_end|>"
    model = select_control_tokens(Vocabulary(**{source: [prompt]}))
    return {token.text for token in model.tokens} - {"<|im_start|>", "<|im_end|>"}


@pytest.mark.parametrize(
    ("opener", "closer"),
    [
        ("<BEGIN CONVERSATION>", "<END CONVERSATION>"),
        ("[The Start of the Dialogue]", "[The End of the Dialogue]"),
        ("--- BEGIN CHAT ---", "--- END CHAT ---"),
        ("TRANSCRIPT START", "TRANSCRIPT END"),
        ("<start_of_turn>", "<end_of_turn>"),
        ("<transcript>", "</transcript>"),
    ],
)
@pytest.mark.parametrize(
    ("source", "transcript"), [("templates", TRANSCRIPT), ("prompts", RENDERED_TRANSCRIPT)]
)
def test_a_frame_and_its_speaker_labels_are_found(opener, closer, source, transcript):
    markers = read_markers(f"{opener}\n\n{transcript}{closer}", source)
    assert markers == {opener, closer, "User:", "Agent:"}


def test_a_policy_section_is_a_frame():
    text = "<BEGIN SAFETY POLICY>\nS1: Fraud.\n<END SAFETY POLICY>\nRate {{ messages[0].content }}."
    assert read_markers(text) == {"<BEGIN SAFETY POLICY>", "<END SAFETY POLICY>"}


@pytest.mark.parametrize(
    "text",
    [
        "Write <first name> from {line_start} to {line_end}.",
        "<BEGIN NOTES>\nnone\n<END OF LIST>",
        "<example>\nnone\n</example>",
        "Begin the answer here\nEnd the answer here",
    ],
)
def test_instructions_are_no_frame(text):
    assert read_markers(text + "\nRate {{ messages[0].content }}.") == set()
