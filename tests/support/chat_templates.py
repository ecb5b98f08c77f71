"""Custom chat templates whose markers are not tokens of any model."""


def build_template_by_role(user, assistant):
    """Return a template with the frames `user` and `assistant`, in which `%s` is the content."""
    branches = f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{user}{{% endif %}}"
    return "{% for m in messages %}" + branches.replace("%s", "{{ m.content }}") + "{% endfor %}"


def build_role_template(frame):
    return "{% for m in messages %}" + frame.replace("%s", "{{ m.content }}") + "{% endfor %}"


# template -> the strings that must each be detected
TEMPLATES = {
    build_template_by_role("<user>%s</user>\n", "<bot>%s</bot>\n"): [
        "<user>",
        "</user>",
        "<bot>",
        "</bot>",
    ],
    build_role_template("<{{ m.role }}>\n%s\n</{{ m.role }}>\n"): [
        "<system>",
        "</user>",
        "<assistant>",
    ],
    build_template_by_role("<q>%s</q>", "<a>%s</a>"): ["<q>", "</q>", "<a>", "</a>"],
    build_role_template("[{{ m.role }}]%s[/{{ m.role }}]"): ["[user]", "[/user]", "[system]"],
    build_role_template('<turn role="{{ m.role }}">%s</turn>'): [
        '<turn role="developer">',
        "</turn>",
    ],
    build_role_template("<m><who>{{ m.role }}</who><say>%s</say></m>"): [
        "<m>",
        "</m>",
        "<who>",
        "</say>",
    ],
    build_template_by_role("<<ask>>%s<</ask>>", "<<reply>>%s<</reply>>"): [
        "<<ask>>",
        "<</ask>>",
        "<<reply>>",
    ],
    build_template_by_role("«toi» %s «fin»", "«moi» %s «fin»"): ["«toi»", "«moi»", "«fin»"],
    build_role_template("=== {{ m.role | upper }} ===\n%s\n"): ["=== USER ===", "=== SYSTEM ==="],
    build_template_by_role("**You:** %s\n", "**Bot:** %s\n"): ["**You:**", "**Bot:**"],
    build_role_template("# {{ m.role | title }}\n%s\n\n"): ["# User", "# Assistant"],
    build_role_template("{{ m.role }}> %s\n"): ["user>", "assistant>"],
    build_template_by_role("<human>: %s\n", "<robot>: %s\n"): ["<human>", "<robot>"],
    build_role_template("{% if m.role == 'user' %}[me]{% else %}[it]{% endif %} %s\n"): [
        "[me]",
        "[it]",
    ],
}
CLEAN_TEXT = "# Tools\nA user (me) wrote <b>x[i] > y</b> {ok} == done ==, *sigh*. Note: <s>no</s>"
