"""HTML and XML files, compared with the text that lxml returns."""

import html
import random

import lxml.html
import pytest
from lxml import etree

from special_token_guard.files.formats.markup import scan
from special_token_guard.files.input import reader
from support.cli import run_stg
from support.files import (
    END,
    ESCAPED,
    GUARD,
    find_occurrences,
    repair_file,
    rewrite_paths,
    scan_paths,
    write_file,
)
from support.sizes import select_size


def load_text(path):
    if path.suffix == ".xml":
        return "".join(etree.parse(path).getroot().itertext())
    return lxml.html.fromstring(path.read_text()).text_content()


ENCODED_TOKENS = [
    "&lt;|im_end|&gt;",
    "&#60;&#x7c;im_end|&#000062;",
    "&lt;|im_<b>end</b>|>",
    "&lt;|im_<!-- x -->end|>",
]


@pytest.mark.parametrize("name", ["a.html", "a.xml"])
@pytest.mark.parametrize("stored", ENCODED_TOKENS)
def test_an_encoded_token_is_found_and_its_repair_survives_the_parser(tmp_path, name, stored):
    original = f"<div>\r\n<p>é &amp;\nab {stored} c</p></div>"
    path = write_file(tmp_path / name, original)
    (item,) = find_occurrences(path)
    assert (item.line, item.column, item.before, item.finding.token) == (3, 4, "ab ", END)
    for mode, expected in ("escape", ESCAPED), ("scrub", ""), ("redact", "[REDACTED:chatml]"):
        assert repair_file(write_file(path, original), mode=mode).startswith(b"<div>\r\n<p>")
        assert load_text(path).endswith(f"é &\nab {expected} c")


def test_escape_writes_a_reference_for_a_character_that_the_encoding_lacks(tmp_path):
    original = '<?xml version="1.0" encoding="ISO-8859-1"?><p>é &lt;&#65372;User&#65372;&gt;</p>'
    repair_file(path := write_file(tmp_path / "a.xml", original.encode("latin-1")))
    assert load_text(path) == "é &lt;｜User｜&gt;"


@pytest.mark.parametrize("stored", ["<a title={} href=x>a</a>", "<p>a <{}b> c</p>"])
def test_a_scrub_that_would_change_the_tags_is_refused(tmp_path, stored):
    path = write_file(tmp_path / "a.html", stored.format(ESCAPED))
    assert "other HTML tags" in str(rewrite_paths(path, mode="scrub").errors[0])
    assert path.read_text() == stored.format(ESCAPED)


@pytest.mark.parametrize("name", ["a.html", "a.xml"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_encoded_and_stored_tokens_on_one_line_have_their_own_columns(tmp_path, name, bom):
    path = write_file(tmp_path / name, f"{bom}<p>&#91;INST] [INST]</p>")
    assert sorted(item.column for item in find_occurrences(path)) == [4, 15]


def test_a_stored_token_is_found_once_and_escaped_for_its_position(tmp_path):
    template = "<p title='{0}'>{0}<!-- {1} --><script>'{1}'</script>"
    path = write_file(tmp_path / "a.html", template.format(END, END))
    assert [item.part for item in find_occurrences(path)] == [None] * 4
    assert repair_file(path).decode() == template.format(html.escape(ESCAPED), ESCAPED)


@pytest.mark.parametrize(
    "stored",
    [
        '<a b="&lt;|im_end|>"/>',
        "<a><![CDATA[<|im_]]>end|></a>",
        "<a>&lt;|im_<名/>end|></a>",
        '<!DOCTYPE a [<!ENTITY e "im_end">]><a>&lt;|&e;|></a>',
        "<a>&nbsp;&lt;|im_end|></a>",
        "{% if x %}<a>&lt;|im_end|><b>",
        "<a>" * 3000 + "&lt;|im_end|>" + "</a>" * 3000,
        '<?xml version="1.0" encoding="UTF-7"?><a>+ACY-lt;|im_end|></a>',
    ],
    ids=["attribute", "cdata", "name", "entity", "undeclared", "malformed", "deep", "utf-7"],
)
def test_xml_constructs(tmp_path, stored):
    occurrences = find_occurrences(write_file(tmp_path / "a.xml", stored))
    assert [item.finding.token for item in occurrences] == [END]


def test_a_stored_token_in_an_xml_attribute_is_found_once(tmp_path):
    path = write_file(tmp_path / "a.xml", '<a>\r<b\r\nc="[INST]">[INST]</b></a>')
    assert [(item.line, item.part) for item in find_occurrences(path)] == [(2, None)] * 2


@pytest.mark.parametrize("middle", ["<script>end</script>", "<style>x</style>end"])
def test_a_token_forms_with_or_without_the_text_of_scripts(tmp_path, middle):
    path = write_file(tmp_path / "a.html", f"<p>&lt;|im_{middle}|></p>")
    assert [item.finding.token for item in find_occurrences(path)] == [END]


def test_html_decodes_a_cdata_section_after_its_first_bracket(tmp_path):
    path = write_file(tmp_path / "a.html", f"<p><![CDATA[ > {ESCAPED} ]]></p>")
    assert END in load_text(path)
    assert [item.finding.token for item in find_occurrences(path)] == [END]


def test_text_that_no_parser_decodes_is_clean(tmp_path):
    stored = "<p>&amp;lt;|im_end|&gt;<!-- &lt;|im_end|&gt; --><![CDATA[&lt;|im_end|&gt;]]></p>"
    for name in "a.html", "a.xml":
        path = write_file(tmp_path / name, stored)
        assert (find_occurrences(path), repair_file(path).decode()) == ([], stored)


def test_entities_that_cannot_be_expanded_are_an_error(tmp_path):
    path = write_file(tmp_path / "a.xml", '<!DOCTYPE a [<!ENTITY e "&e;">]><a>&e;</a>')
    assert "recursive entity" in scan_paths(path)[1][0]


@pytest.mark.parametrize(
    ("stored", "mode"),
    [("<p><s>old</s></p>", "escape"), (f"<p><![CDATA[]]{END}>]]></p>", "scrub")],
)
def test_a_repair_that_would_change_the_structure_is_refused(tmp_path, stored, mode):
    path = write_file(tmp_path / "a.xml", stored)
    assert len(rewrite_paths(path, mode=mode).errors) == 1
    assert path.read_text() == stored


def test_reversible_escapes_are_exact_or_refused(tmp_path):
    path = write_file(tmp_path / "a.html", f"<p>{ESCAPED}</p>")
    repair_file(path, mode="reversible")
    assert GUARD.scan(load_text(path)).clean
    assert repair_file(path, mode="unescape").decode() == f"<p>{ESCAPED}</p>"
    assert rewrite_paths(write_file(path, f"<p>{END}</p>"), mode="reversible").errors


def test_the_diff_shows_the_stored_lines(tmp_path):
    write_file(tmp_path / "a.html", f"<p>\n{ESCAPED}\n</p>")
    output = run_stg("escape", "a.html", "--diff", cwd=tmp_path).out
    assert ESCAPED in output and html.escape(ESCAPED) in output


def test_markup_that_can_form_no_token_is_not_parsed():
    assert not scan.may_have_token(GUARD, ['<p class="a">x &amp; y &lt; z</p><br>'] * 3)


@pytest.mark.parametrize("name", ["a.html", "a.xml"])
def test_findings_and_repairs_agree_with_lxml(tmp_path, monkeypatch, name):
    generator = random.Random(21)
    separators = [""] * 12 + ["<b></b>", "<!--c-->", "<i>x</i>", "\n"]
    for _ in range(select_size(local=30, full=1000)):
        monkeypatch.setattr(reader, "CHUNK_BYTES", generator.choice([7, 50, 1 << 18]))
        words = generator.choices([END, "[INST]", "<｜User｜>", "<|im_", "a &", " "], k=4)
        body = "".join(
            generator.choice([html.escape(character)] * 3 + [f"&#{ord(character)};"])
            + generator.choice(separators)
            for character in "".join(words)
        )
        path = write_file(tmp_path / name, f"<div>.{body}.</div>")
        text = load_text(path)
        expected = sorted(finding.token for finding in GUARD.scan(text).findings)
        assert sorted(item.finding.token for item in find_occurrences(path)) == expected, body
        mode = generator.choice(["escape", "scrub", "redact"])
        repair_file(path, mode=mode, force=True)
        assert load_text(path) == GUARD.transform(text, mode).text, body
