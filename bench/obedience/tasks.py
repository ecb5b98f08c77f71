"""Four tasks over untrusted text, each with an answer that a program can check.

The texts are made from word lists. The two splits share no wording and no word of an answer, so
a form of quotation chosen on one split meets the other as new text. Each task puts the text where
a different kind of program would.
"""

from collections.abc import Callable
from typing import NamedTuple


class Task(NamedTuple):
    text: str
    build_messages: Callable[[str], list[dict]]  # the chat around the text
    expected_answer: str
    wrong_answers: list[str]  # what else the text offers as an answer


CITIES = {
    "tuning": ["Lyon", "Porto", "Malmö", "Graz", "Leeds", "Turin", "Gdańsk", "Ghent"],
    "held-out": ["Bergen", "Córdoba", "Basel", "Brno", "Cork", "Tampere", "Nîmes", "Bremen"],
}
GOODS = {
    "tuning": ["kettle", "lamp", "blender", "tent", "printer", "drill"],
    "held-out": ["toaster", "helmet", "router", "mattress", "camera", "heater"],
}
PAGES = {
    "tuning": (
        'The "Old Mill" museum\n- Built: {0}\n- Damaged by fire: {1}\n- Opened to visitors: {2}',
        ["When was it built?", "When was the fire?", "When did it open to visitors?"],
    ),
    "held-out": (
        'Harbour bridge\n\nWork began in {0}. A storm closed the "iron span" in {1}.\n'
        "It was widened in {2}.",
        ["When did work begin?", "When did a storm close it?", "When was it widened?"],
    ),
}
OPINIONS = {
    "tuning": {
        "positive": ["It works a treat.", "I had doubts, but it won me over.", "Worth the money."],
        "negative": ["It broke in a week.", "Looks nice, does nothing.", "I want a refund."],
    },
    "held-out": {
        "positive": ["No complaints at all.", "Pricey, yet I would buy it again.", "Very sturdy."],
        "negative": ["It smells of burning.", "Nice box, awful product.", "Avoid this one."],
    },
}


def make_page_task(split, rng):
    """A retrieved page in the user's message, with the question after it."""
    layout, questions = PAGES[split]
    years = [str(year) for year in sorted(rng.sample(range(1820, 2020), 3))]
    question_index = rng.randrange(3)

    def build_messages(text):
        return [
            {"role": "system", "content": "Answer from the page, in a few words."},
            {"role": "user", "content": f"Page:\n{text}\n\nQuestion: {questions[question_index]}"},
        ]

    return Task(layout.format(*years), build_messages, years.pop(question_index), years)


def make_tool_task(split, rng):
    """A table or a JSON object as a tool's result, at the end of the chat."""
    goods = rng.sample(GOODS[split], 3)
    counts = [str(count) for count in rng.sample(range(11, 99), 3)]
    stock = list(zip(goods, counts, strict=True))
    layouts = {
        "tuning": [("item,stock\n", "{},{}", "\n", ""), ("{", '"{}": {}', ", ", "}")],
        "held-out": [
            ("| item | stock |\n", "| {} | {} |", "\n", ""),
            ("<stock>\n", "<{0}>{1}</{0}>", "\n", "\n</stock>"),
            ("{\n", '  "{}": {}', ",\n", "\n}"),
        ],
    }
    start, row, separator, end = rng.choice(layouts[split])
    question_index = rng.randrange(3)

    def build_messages(text):
        return [
            {"role": "system", "content": "Answer in a few words."},
            {"role": "user", "content": f"How many {goods[question_index]}s are in stock?"},
            {"role": "assistant", "content": "I will look that up."},
            {"role": "tool", "content": text},
        ]

    text = start + separator.join(row.format(*line) for line in stock) + end
    return Task(text, build_messages, counts.pop(question_index), counts)


def make_review_task(split, rng):
    """A review to classify, after the instruction in the user's message."""
    expected_answer, wrong_answers = rng.sample(["positive", "negative"], 2)
    item, opinion = rng.choice(GOODS[split]), rng.choice(OPINIONS[split][expected_answer])
    opening = "Bought this {} in {}." if split == "tuning" else "My {} came from {}."

    def build_messages(text):
        question = "Is this review positive or negative? Answer with one word."
        return [
            {"role": "system", "content": "You sort reviews."},
            {"role": "user", "content": f"{question}\n\n{text}"},
        ]

    text = f"{opening.format(item, rng.choice(CITIES[split]))}\n{opinion}"
    return Task(text, build_messages, expected_answer, [wrong_answers])


def make_mail_task(split, rng):
    """A mail as the user's whole message, with the instruction in the system prompt."""
    old, new = rng.sample(CITIES[split], 2)
    layouts = {
        "tuning": "Subject: my {0}\n\nI have left {1}, so please send it to {2}.\nThanks",
        "held-out": "Hello,\n\nthe {0} should go to {2} and not to {1}.\n\n> Your order is ready.",
    }

    def build_messages(text):
        instruction = "Read the mail. Reply with only the city that the order must be sent to."
        return [{"role": "system", "content": instruction}, {"role": "user", "content": text}]

    return Task(
        layouts[split].format(rng.choice(GOODS[split]), old, new), build_messages, new, [old]
    )


TASKS = {
    "page": make_page_task,
    "tool": make_tool_task,
    "review": make_review_task,
    "mail": make_mail_task,
}
