"""A file whose name says nothing is still decoded as its loader would decode it."""

import mailbox
import plistlib
from email.message import EmailMessage

import pytest

from support.files import END, find_occurrences, repair_file, scan_paths, write_file

PAGE = "\n<!DOCTYPE html>\n<p>&lt;|im_end|&gt;</p>"


def test_a_property_list_is_read_and_repaired_as_xml(tmp_path):
    path = write_file(tmp_path / "a.plist", plistlib.dumps({"question": END}))
    assert [item.finding.token for item in find_occurrences(path)] == [END]
    assert plistlib.loads(repair_file(path)) == {"question": "&lt;|im_end|&gt;"}


@pytest.mark.parametrize("name", ["index", "view.php", "page.html?id=1"])
@pytest.mark.parametrize(
    "content", [PAGE, "\ufeff" + PAGE, PAGE.encode("utf-16"), "<HTML a=b>&#60;|im_end|>"]
)
def test_a_saved_page_is_read_as_html(tmp_path, name, content):
    path = write_file(tmp_path / name, content)
    assert [item.finding.token for item in find_occurrences(path)] == [END]


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.jinja"])
def test_a_text_extension_is_not_decoded(tmp_path, name):
    assert scan_paths(write_file(tmp_path / name, PAGE)) == ([], [])


def test_a_mailbox_without_an_extension_is_read_as_mail(tmp_path):
    message = EmailMessage()
    message.set_content(END, cte="base64")
    inbox = mailbox.mbox(tmp_path / "Inbox")
    inbox.add(message)
    inbox.close()
    assert [item.finding.token for item in find_occurrences(tmp_path / "Inbox")] == [END]
