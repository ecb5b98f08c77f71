"""The result of the traversal: one `Edit` for each string that has findings or that changes.

Everything that changes a row derives from that list. `apply_edits` makes the cleaned copy, a file
format splices each `cleaned` string into the stored row, the proxy chooses its escapes from the
`replacements`, and `quote` wraps the strings whose `context` is quotable. For the row
`{"messages": [{"role": "user", "content": "a <s> b"}]}` in `escape` mode, the one edit has

    path           ("messages", 0, "content")
    context        Context("content", role="user", ...)
    replacements   [(2, 5, "&lt;s&gt;")]
    cleaned        "a &lt;s&gt; b"

A string of JSON text, such as a call's arguments, has one edit for all the strings inside it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..core.entities import Replacement, splice
from ..core.errors import ChatError
from ..core.json_tree import find_key_suffixes
from ..core.results import Finding, Match, OutermostFilter, build_finding
from .paths import (
    ContainerNode,
    Member,
    RowTree,
    StringLocation,
    format_dotted_path,
    format_pointer,
)
from .rules import Context


class Edit:
    """One string of a row, and what it becomes. In a scan, `cleaned` equals `text`."""

    __slots__ = ("_findings", "_replacements", "cleaned", "location", "matches")

    def __init__(
        self,
        location: StringLocation,
        cleaned: str,
        matches: Iterable[Match] = (),
        replacements: Iterable[Replacement] | None = None,
    ) -> None:
        """`replacements` may be lazy. By default the whole text is one replacement."""
        self.location = location
        self.cleaned = cleaned
        self.matches = matches
        self._replacements = replacements
        self._findings: list[Finding] | None = None

    @property
    def path(self) -> tuple[Any, ...]:
        """The keys and list indices from the original row down to the string."""
        return self.location.path

    @property
    def is_key(self) -> bool:
        """Whether the string is the last key of `path`, and not the value under it."""
        return self.location.is_key

    @property
    def context(self) -> Context:
        return self.location.context

    @property
    def text(self) -> str:
        return self.location.text

    @property
    def replacements(self) -> list[Replacement]:
        """Sorted, disjoint ranges of `text` with their new text. They turn it into `cleaned`."""
        if self._replacements is not None:
            return list(self._replacements)
        return [] if self.cleaned == self.text else [(0, len(self.text), self.cleaned)]

    @property
    def findings(self) -> list[Finding]:
        """Sorted by index. They are built on first use."""
        if not self.matches:
            return []
        if self._findings is None:
            path = self.path
            pointer_and_scope = format_pointer(path), self.context.role or format_dotted_path(path)
            self._findings = [
                build_finding(self.text, match, 0, *pointer_and_scope)
                for match in OutermostFilter()(self.matches)
            ]
        return self._findings

    def with_cleaned(self, cleaned: str) -> Edit:
        """Return a copy whose whole text is replaced by `cleaned`."""
        return Edit(self.location, cleaned, self.matches)

    def with_insertions(self, insertions: Iterable[Replacement]) -> Edit:
        """Return a copy that also makes `insertions`, whose indices refer to `text`."""
        replacements = sorted([*self.replacements, *insertions])
        return Edit(self.location, splice(self.text, replacements), self.matches, replacements)


class RowEdits(NamedTuple):
    """The edits to one of many rows that were cleaned together."""

    row_index: int  # the row's index in the batch
    tree: RowTree
    edits: list[Edit]  # those with findings are in the order in which JSON writes the strings
    error: ChatError | None = None  # why the row could not be checked
    watched: Sequence[Member] = ()
    taught_tags: frozenset[str] = frozenset()  # see `markup/history.py`

    @property
    def findings(self) -> list[Finding]:
        return [finding for edit in self.edits for finding in edit.findings]

    def build_row(self) -> Any:
        return apply_edits(self.tree, self.edits)


def apply_edits(tree: RowTree, edits: Iterable[Edit]) -> Any:
    """Return a copy of the row with `edits` applied. Unchanged containers are shared with it."""
    copies: dict[ContainerNode, Any] = {tree.root: tree.root.container.copy()}
    renames: dict[ContainerNode, dict[str, str]] = {}
    for node in tree.converted:
        _copy_container(node, copies)
    for edit in edits:
        location = edit.location
        if edit.cleaned != location.text:
            container = _copy_container(location.node, copies)
            if location.is_key:
                renames.setdefault(location.node, {})[location.key] = edit.cleaned
            else:
                container[location.key] = edit.cleaned
    for node in reversed(copies):  # inner containers first
        if isinstance(node.container, tuple) and node.parent:
            copies[node.parent][node.key] = tuple(copies[node])
    for node, new_keys in renames.items():
        members = [(new_keys.get(key, key), value) for key, value in copies[node].items()]
        copies[node].clear()
        copies[node].update(members)
    return copies[tree.root][0]


def _copy_container(node: ContainerNode, copies: dict[ContainerNode, Any]) -> Any:
    """Return the copy of `node`'s container, first adding it and its ancestors to `copies`.

    As a recursive closure, this would be a reference cycle that keeps the whole request in memory.
    """
    if node in copies or not node.parent:
        return copies[node]
    original = node.container
    copy = dict(original) if isinstance(original, dict) else list(original)
    _copy_container(node.parent, copies)[node.key] = copies[node] = copy
    return copy


def keep_keys_distinct(key_edits: dict[int, Edit]) -> None:
    """Append a number to each cleaned key that would equal another key of its object."""
    by_object: dict[ContainerNode, dict[str, int]] = defaultdict(dict)
    for index, edit in key_edits.items():
        if edit.cleaned != edit.text:
            by_object[edit.location.node][edit.text] = index
    for node, indices in by_object.items():
        renames = {key: key_edits[index].cleaned for key, index in indices.items()}
        for key, suffix in find_key_suffixes(renames, node.container.keys() - renames).items():
            edit = key_edits[indices[key]]
            key_edits[indices[key]] = edit.with_insertions([(len(key), len(key), suffix)])


def merge_edits(tree: RowTree, first: list[Edit], second: Iterable[Edit]) -> list[Edit]:
    """Merge two passes into edits of the original row. `second` edits the output of `first`."""
    merged = {(edit.location.node, edit.location.key, edit.is_key): edit for edit in first}
    original_keys = {(edit.location.node, edit.cleaned): edit.text for edit in first if edit.is_key}
    # The nodes of the original row, by parent and key.
    nodes: dict[tuple[ContainerNode, Any], ContainerNode] = {}
    for node in (*tree.converted, *(edit.location.node for edit in first)):
        while node.parent and (node.parent, node.key) not in nodes:
            nodes[node.parent, node.key] = node
            node = node.parent

    originals: dict[ContainerNode, ContainerNode] = {}  # by the node of the copy

    def find_original_member(parent: ContainerNode, key: Any) -> tuple[ContainerNode, Any]:
        original = originals.get(parent, tree.root)
        return original, original_keys.get((original, key), key)

    for edit in second:
        ancestors, node = [], edit.location.node
        while node.parent and node not in originals:
            ancestors.append((node, node.parent))
            node = node.parent
        for node, parent in reversed(ancestors):
            member = find_original_member(parent, node.key)
            # A container that the first pass did not enter is shared between the row and its copy.
            originals[node] = nodes.get(member) or ContainerNode(
                node.container, *member, node.message_number
            )
        node, key = find_original_member(edit.location.node, edit.location.key)
        location = StringLocation(edit.text, edit.context, node, key, edit.location.slot)
        earlier = merged.get((node, key, edit.is_key)) or Edit(location, edit.text)
        merged[node, key, edit.is_key] = earlier.with_cleaned(edit.cleaned)
    return list(merged.values())
