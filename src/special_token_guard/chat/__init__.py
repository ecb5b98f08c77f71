"""Chat requests and dataset rows. `cleaner.py` explains the traversal, and `rules` the fields."""

from .cleaner import RequestCleaner, RowCleaner
from .edits import Edit, RowEdits, apply_edits
from .paths import Member
from .rules import is_message

__all__ = [
    "Edit",
    "Member",
    "RequestCleaner",
    "RowCleaner",
    "RowEdits",
    "apply_edits",
    "is_message",
]
