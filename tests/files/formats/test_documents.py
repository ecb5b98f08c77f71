"""PDF and Office files, generated with the common library for each format."""

import base64
import io
import json
import re
import zipfile
import zlib
from functools import reduce
from itertools import batched

import docx
import openpyxl
import pptx
import pytest
from openpyxl.comments import Comment
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from special_token_guard.files.formats import documents
from special_token_guard.files.formats.pdf import streams
from support.cli import run_stg
from support.files import END, find_occurrences, rewrite_paths, scan_paths, write_file


def find_token_parts(path):
    """Returns the document part and the following text of each token in `path`."""
    return sorted((occurrence.part, occurrence.after) for occurrence in find_occurrences(path))


def write_pdf(path, *pages, **options):
    canvas = Canvas(str(path), **options)
    for text in pages:
        if text is None:
            canvas.drawImage(ImageReader(Image.new("L", (9, 9))), 0, 0)
        else:
            canvas.drawString(50, 700, text)
        canvas.showPage()
    canvas.save()
    return path


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return path


def test_pdf_pages_comments_forms_and_properties(tmp_path):
    canvas = Canvas(str(tmp_path / "a.pdf"))
    canvas.setTitle(f"{END}title")
    canvas.textAnnotation(f"{END}comment")
    canvas.acroForm.textfield(value=f"{END}form")
    canvas.showPage()
    canvas.setFillColorRGB(1, 1, 1)
    canvas.drawString(50, 700, f"{END}white")
    canvas.save()
    assert find_token_parts(tmp_path / "a.pdf") == [
        *[("page 1", "comment"), ("page 1", "form"), ("page 2", "white"), ("properties", "title")]
    ]


def test_a_pdf_of_images_is_not_clean(tmp_path):
    assert "OCR" in scan_paths(write_pdf(tmp_path / "a.pdf", None, None))[1][0]
    report = json.loads(
        run_stg("scan", "--json", write_pdf(tmp_path / "b.pdf", None, "text")).stdout
    )
    assert [skip["reason"] for skip in report["skipped"]] == ["scanned page"]


def test_docx_runs_comments_hidden_text_headers_and_properties(tmp_path):
    document = docx.Document()
    bold = document.add_paragraph("<|im_").add_run("end|>runs")
    bold.bold = True
    document.add_comment(bold, f"{END}comment")
    document.add_paragraph().add_run(f"{END}hidden").font.hidden = True
    document.add_page_break()
    document.add_table(1, 2).cell(0, 1).text = f"{END}cell"
    document.add_paragraph("<|im_")
    document.add_paragraph("end|> is on another line")
    document.sections[0].header.paragraphs[0].text = f"{END}header"
    document.core_properties.title = f"{END}title"
    document.save(tmp_path / "a.docx")
    assert find_token_parts(tmp_path / "a.docx") == [
        *[("docProps/core.xml", "title"), ("page 1", "hidden"), ("page 1", "runs")],
        *[("page 2", "cell"), ("word/comments.xml", "comment"), ("word/header1.xml", "header")],
    ]


def test_slides_are_numbered_in_presentation_order(tmp_path):
    deck = pptx.Presentation()
    for word in "moved", "first":
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text = END + word
    slide.notes_slide.notes_text_frame.text = f"{END}notes"
    order = deck.element.sldIdLst
    order.append(order[0])
    deck.save(tmp_path / "a.pptx")
    expected = [("slide 1", "first"), ("slide 1, notes", "notes"), ("slide 2", "moved")]
    assert find_token_parts(tmp_path / "a.pptx") == expected


def test_cells_of_visible_and_hidden_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Prices"
    book.active["AB3"] = f"{END}cell"
    book.active["AB3"].comment = Comment(f"{END}comment", "")
    book.create_sheet("Empty")
    hidden = book.create_sheet("Old")
    hidden.sheet_state = "hidden"
    hidden["A1"], hidden["C2"], hidden["XFD1048576"] = 5, f"{END}hidden", f"{END}far"
    book.save(tmp_path / "a.xlsx")
    assert find_token_parts(tmp_path / "a.xlsx") == [
        *[("sheet Old, cell C2", "hidden"), ("sheet Old, cell XFD1048576", "far")],
        *[("sheet Prices, cell AB3", "cell"), ("xl/comments/comment1.xml", "comment")],
    ]


@pytest.mark.parametrize(
    ("name", "body", "part"),
    [
        ("a.odt", "<o:text><t:soft-page-break/>TEXT</o:text>", "page 2"),
        ("a.odp", "<o:presentation><t:page/><t:page>TEXT</t:page></o:presentation>", "slide 2"),
        (
            "a.ods",
            '<o:spreadsheet><t:table t:name="One">TEXT</t:table></o:spreadsheet>',
            "sheet One",
        ),
    ],
)
def test_open_document(tmp_path, name, body, part):
    text = "<t:p>&lt;|im_<o:annotation><t:p>a</t:p></o:annotation><t:span>end|></t:span>x</t:p>"
    content = f'<o:body xmlns:o="urn:o" xmlns:t="urn:t">{body.replace("TEXT", text)}</o:body>'
    assert find_token_parts(write_zip(tmp_path / name, {"content.xml": content})) == [(part, "x")]


def test_an_epub_with_malformed_xhtml(tmp_path):
    page = "<p>a&nbsp;b<br>&lt;｜User｜&gt;x<p><!-- &lt; -->"
    assert find_token_parts(write_zip(tmp_path / "a.epub", {"one.xhtml": page})) == [
        ("one.xhtml", "x")
    ]


CHAPTERS = {
    "utf-16": "<p>&lt;|im_end|>x</p>".encode("utf-16"),
    "declared": '<?xml version="1.0" encoding="GBK"?><p>&lt;｜User｜>x</p>'.encode("gbk"),
    "cdata": f"<p><![CDATA[{END}]]>x</p>",
    "deep": "<div>" * 3000 + "&lt;|im_end|>x" + "</div>" * 3000,
    "deep-malformed": "<div>" * 3000 + "<s>&lt;|im_end|></s>x",
}


@pytest.mark.parametrize("name", CHAPTERS)
def test_epub_chapters(tmp_path, name):
    path = write_zip(tmp_path / "a.epub", {"one.xhtml": CHAPTERS[name]})
    assert find_token_parts(path) == [("one.xhtml", "x")]


def test_an_epub_with_drm_is_an_error(tmp_path):
    files = {"a.xhtml": "noise", "META-INF/encryption.xml": '<e><r URI="a.xhtml"/></e>'}
    assert "DRM" in scan_paths(write_zip(tmp_path / "a.epub", files))[1][0]


CONTENT = f"BT /F1 9 Tf 9 9 Td ({END}) Tj ET".encode()
DEFLATED = zlib.compress(CONTENT)


def write_pdf_stream(path, stream, filter_name=b"FlateDecode", object_number=4):
    """Writes a one-page PDF whose content is `stream`."""
    content = format_stream(stream, b"/Filter/" + filter_name)
    return write_pdf_objects(path, b"%d 0 R" % object_number, content)


def format_stream(data, entries=b""):
    return b"<<%s/Length %d>>stream\n%s\nendstream" % (entries, len(data), data)


def write_pdf_objects(path, contents, *others):
    """Writes a one-page PDF with `contents` as its `/Contents`, and `others` from object 4 on."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents %s>>" % contents,
        *others,
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % item for item in enumerate(objects, 1))
    return write_file(path, b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF")


@pytest.mark.parametrize("stream", [DEFLATED, DEFLATED[:-4]], ids=["whole", "no-checksum"])
def test_a_complete_pdf_stream_is_read(tmp_path, stream):
    assert find_token_parts(write_pdf_stream(tmp_path / "a.pdf", stream)) == [("page 1", "")]


@pytest.mark.parametrize(
    "arguments",
    [
        [b"xx" + DEFLATED[2:]],
        [DEFLATED[:20]],
        [DEFLATED[:9] + b"?" + DEFLATED[10:]],
        [DEFLATED, b"FlateDecodf"],
        [DEFLATED, b"FlateDecode", 9],
    ],
    ids=["header", "truncated", "changed", "filter", "missing"],
)
def test_a_damaged_pdf_stream_is_an_error(tmp_path, arguments):
    (error,) = scan_paths(write_pdf_stream(tmp_path / "a.pdf", *arguments))[1]
    assert re.search(r"object \d,? is (damaged|missing)", error)


def test_a_pdf_stream_above_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAM_BYTES", 1000)
    path = write_pdf_stream(tmp_path / "a.pdf", zlib.compress(b" " * 1000 + CONTENT))
    assert "a.pdf: has a stream that expands to over 1,000 bytes" in scan_paths(path)[1][0]


def test_a_pdf_that_is_encrypted_without_a_password_is_read(tmp_path):
    assert find_token_parts(write_pdf(tmp_path / "a.pdf", END, encrypt="")) == [("page 1", "")]


def test_the_report_names_the_page(tmp_path):
    data = write_pdf(tmp_path / "a.pdf", "fine", f"bye {END}").read_bytes()
    result = run_stg("scan", "--input-format", "pdf", stdin=data)
    assert result.stdout.decode() == f"<stdin>: high chatml, page 2: bye »{END}«\n"
    assert json.loads(run_stg("scan", "--json", tmp_path).stdout)["findings"][0]["part"] == "page 2"


@pytest.mark.parametrize("name", ["a.pdf", "a.docx", "a.xlsx", "a.xls", "a.pptx", "a.odt"])
def test_a_damaged_document_is_an_error(tmp_path, name):
    unrelated_zip = io.BytesIO()
    for content in b"", b"words", write_zip(unrelated_zip, {"a.txt": END}).getvalue():
        (error,) = scan_paths(write_file(tmp_path / name, content))[1]
        assert "cannot be read as" in error and "password" not in error


def test_an_encrypted_pdf_is_an_error(tmp_path):
    assert "password" in scan_paths(write_pdf(tmp_path / "a.pdf", END, encrypt="secret"))[1][0]


def test_a_document_above_the_decompressed_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_XML_BYTES", 1000)
    path = write_zip(tmp_path / "a.docx", {"word/document.xml": f"<p>{'a' * 1000}</p>"})
    assert "over 1,000 bytes" in scan_paths(path)[1][0]


def test_a_repair_refuses_only_a_document_with_a_token(tmp_path):
    assert rewrite_paths(write_pdf(tmp_path / "a.pdf", "fine")).errors == []
    assert "not repaired" in str(rewrite_paths(write_pdf(tmp_path / "a.pdf", END)).errors[0])


def test_an_embedded_file_is_listed_as_skipped(tmp_path):
    files = {"word/document.xml": "<p/>", "word/media/a.png": ""}
    write_zip(tmp_path / "a.docx", files)
    write_zip(tmp_path / "b.docx", files | {"word/chunk.mht": END})
    report = json.loads(run_stg("scan", "--json", ".", cwd=tmp_path).stdout)
    assert report["skipped"] == [{"path": "b.docx", "reason": "embedded file"}]


def encode_lzw(data):
    """Compresses `data` with libtiff, whose LZW is the same as PDF's."""
    Image.frombytes("L", (len(data), 1), data).save(
        file := io.BytesIO(), "TIFF", compression="tiff_lzw"
    )
    tags = Image.open(file).tag_v2
    return file.getvalue()[tags[273][0] :][: tags[279][0]]


def encode_run_length(data):
    return (
        b"".join(bytes([len(run) - 1, *run]) for run in batched(data, 99, strict=False)) + b"\x80"
    )


ENCODERS = {b"Crypt": bytes, b"LZWDecode": encode_lzw, b"RunLengthDecode": encode_run_length}
PREAMBLE = b"".join(b"BT /F1 9 Tf 9 %d Td (line \\(%d) Tj ET\n" % (n, n**3) for n in range(400))


@pytest.mark.parametrize("filter_name", ENCODERS)
def test_damage_before_a_token_in_a_stream_without_a_checksum_is_not_clean(tmp_path, filter_name):
    encode = ENCODERS[filter_name]
    path = write_pdf_stream(tmp_path / "a.pdf", encode(PREAMBLE + b"\n" + CONTENT), filter_name)
    assert [part for part, _ in find_token_parts(path)] == ["page 1"]
    stream = encode(b"q 1 0 0 1 0 40 cm BT /F1 9 Tf (first) Tj ET Q " + CONTENT)
    for index in range(0, 40, 3):
        for damage in b"(", b"%", b"\x80", b"<", b" BI ":
            damaged = stream[:index] + damage + stream[index + 1 :]
            occurrences, errors = scan_paths(write_pdf_stream(path, damaged, filter_name))[:2]
            assert occurrences or errors, damaged


@pytest.mark.parametrize(
    ("filter_name", "stream"),
    [
        (b"Crypt", b"BT /F1 9 Tf (first) Tj "),
        (b"Crypt", b"BT /F1 9 Tf (first) Tj ET 1 0 0"),
        (b"ASCII85Decode", base64.a85encode(b"q Q q Q ")),
        (b"ASCIIHexDecode", b"q Q".hex().encode()),
        (b"RunLengthDecode", encode_run_length(b"q Q")[:-1]),
        (b"FlateDecode", zlib.compress(b"BT (first) Tj")[:-4]),
        (b"LZWDecode/DecodeParms<</Predictor 12>>", encode_lzw(b"\0q")),
    ],
)
def test_a_truncated_stream_without_a_checksum_is_an_error(tmp_path, filter_name, stream):
    (error,) = scan_paths(write_pdf_stream(tmp_path / "a.pdf", stream, filter_name))[1]
    assert "object 4 is damaged" in error


def test_a_text_object_can_span_the_streams_of_a_page(tmp_path):
    first = format_stream(CONTENT.removesuffix(b"Tj ET"))
    second = format_stream(zlib.compress(b"Tj ET"), b"/Filter/FlateDecode")
    path = write_pdf_objects(tmp_path / "a.pdf", b"[4 0 R 5 0 R]", first, second)
    assert find_token_parts(path) == [("page 1", "")]


@pytest.mark.parametrize(
    ("entries", "objects"),
    [
        (b"4 0 R", [format_stream(DEFLATED[:20], b"/Filter 5 0 R"), b"/FlateDecode"]),
        (b"4 0 R", [b"<</Filter/FlateDecode>>"]),
        (b"4 0 R", [format_stream(CONTENT[:25])]),
        (b"4 0 R/ToUnicode 5 0 R", [format_stream(b"q Q"), format_stream(b"begincmap 1 begin")]),
    ],
    ids=["indirect-filter", "no-stream", "no-filter", "character-map"],
)
def test_damage_in_an_object_that_a_page_refers_to_is_an_error(tmp_path, entries, objects):
    (error,) = scan_paths(write_pdf_objects(tmp_path / "a.pdf", entries, *objects))[1]
    assert re.search(r"object \d,? is (damaged|missing)", error)


def test_a_token_that_pdfium_omits_is_found_in_the_operands(tmp_path):
    path = write_pdf_stream(tmp_path / "a.pdf", b"BT [(<|im\\137)<656e64>(|>)] Tj ET", b"Crypt")
    assert [part for part, _ in find_token_parts(path)] == ["content stream 4"]


@pytest.mark.parametrize(
    ("names", "references"),
    [
        ({"/": "\\"}, {}),
        ({"workbook": "WorkBook", "sheet1": "SHEET1"}, {}),
        ({"xl/": ""}, {"xl/": ""}),
        ({"workbook.xml": "main"}, {"workbook.xml": "main"}),
        ({"sheet1.xml": "a b.part"}, {"sheet1.xml": "a%20b.part"}),
    ],
)
def test_workbook_parts_are_found_by_their_relationships(tmp_path, names, references):
    def rename_parts(text, replacements):
        return reduce(lambda text, pair: text.replace(*pair), replacements.items(), text)

    book = openpyxl.Workbook()
    book.active["B2"] = f"{END}cell"
    book.save(original := io.BytesIO())
    with zipfile.ZipFile(original) as package:
        files = {
            rename_parts(name, names): rename_parts(package.read(name).decode(), references)
            for name in package.namelist()
        }
    path = write_zip(tmp_path / "a.xlsx", files)
    assert find_token_parts(path) == [("sheet Sheet, cell B2", "cell")]
