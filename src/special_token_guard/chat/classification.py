"""Step 3 of the traversal: descend to each candidate, applying the rules along its path."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple, NoReturn

from ..core.errors import ChatError
from ..core.json_syntax import DepthError
from ..core.matching.matcher import Matcher
from . import arguments, brackets, rules
from .index import ConversionError, Index, has_no_text
from .paths import ContainerNode, Member, RowTree, StringLocation, format_pointer
from .rules import Context
from .rules.cache import ObjectRules, get_rule_cache
from .rules.selector import Selector
from .search import Candidates

_MANY_CANDIDATES = 2000


class CleanerConfig(NamedTuple):
    """The options of a cleaner."""

    matcher: Matcher
    is_request: bool
    selector: Selector
    watched: frozenset[str] = frozenset()  # names of members that the caller wants listed
    is_exhaustive: bool = False  # the reference mode; see `cleaner.py`


class SearchedBatch(NamedTuple):
    """Rows after steps 1 and 2."""

    config: CleanerConfig
    rows: Sequence[Any]
    contents: Index
    candidates: Candidates
    is_restored: bool = False  # the escapes will be restored in a model's response


class _UniversalSet:
    def __contains__(self, _: object) -> bool:
        return True


_EVERYTHING = _UniversalSet()


class ClassifiedRow:
    """The `locations` of one row's `candidates`, in JSON serialization order.

    If `candidates` is None, every string is classified. Raises `ChatError` if the row is refused.
    """

    def __init__(
        self, batch: SearchedBatch, row_index: int, candidates: Sequence[object] | None
    ) -> None:
        index = batch.contents
        if row_index in index.errors:
            raise index.errors[row_index]
        row = batch.rows[row_index]
        self.locations: list[StringLocation] = []
        self.watched: list[Member] = []
        self.tree = RowTree.from_row(row)
        self._matcher, self._is_request, selector, self._watched, _ = batch.config
        self._get_converted = index.get_converted
        self._candidates = batch.candidates
        self._message_count = 0
        self._rule_cache = get_rule_cache(self._is_request, selector.names)
        self._keys: Container[object] = _EVERYTHING if candidates is None else batch.candidates.keys
        self._to_visit: Container[int] = _EVERYTHING
        # If many strings are candidates, a set of their ids costs more memory than it saves.
        if candidates is not None and (
            len(candidates) < _MANY_CANDIDATES
            or 4 * len(candidates) < len(index.get_texts(row_index))
        ):
            if not candidates:
                return
            self._to_visit = _collect_ancestor_ids(candidates, index.get_containers(row_index))
        self._visit_value(row, self.tree.root, 0, rules.get_root_context(row, self._is_request), 0)

    def _visit_value(
        self, value: Any, parent: ContainerNode, key: Any, context: Context, depth: int
    ) -> None:
        if isinstance(value, str):
            self._add_text(value, parent, key, context)
            return
        if context.field_kind == "role" and self._is_request and value is not None:
            _raise_refusal(rules.INVALID_ROLE_MESSAGE, parent, key)
        container = value if type(value) in (dict, list) else self._get_converted(value)
        if not isinstance(container, (dict, list, tuple)):
            self._check_unknown_type(container, parent, key, context)
            return
        if depth >= rules.MAX_DEPTH:
            _raise_refusal(str(DepthError(rules.MAX_DEPTH)), parent, key)
        node = ContainerNode(container, parent, key, parent.message_number)
        if container is not value:
            self.tree.converted.append(node)
        if isinstance(container, dict):
            if container:
                self._visit_members(container, node, context, depth)
            return
        context = rules.enter_list(context, map(self._get_converted, container))
        to_visit = self._to_visit
        for item_index, item in enumerate(container):
            if id(item) in to_visit and type(item) not in (int, float):
                self._visit_value(item, node, item_index, context, depth + 1)

    def _visit_members(
        self, members: dict[Any, Any], node: ContainerNode, context: Context, depth: int
    ) -> None:
        object_rules = self._rule_cache.get_object_rules(
            context, rules.get_layout(members), not depth, isinstance(node.key, int)
        )
        if object_rules.context.field_kind == "message":
            self._message_count += 1
            node.message_number = self._message_count
        for key, item in members.items():
            if id(item) not in self._to_visit:
                continue
            member_rules = object_rules.members.get(key) or object_rules.add_member(key)
            name, context, key_context, is_plain = member_rules
            is_candidate_key = key in self._keys  # as is every key that can be refused
            if (is_candidate_key or name in self._watched) and self._is_request:
                self._check_member(node, key, name, object_rules)
            if context.field_kind == "exempt":
                continue
            if isinstance(key, str):
                if is_candidate_key:
                    self.locations.append(StringLocation(key, key_context, node, key, "key"))
            elif not self._has_no_text(key):
                reason = f"cannot look into a key of type {type(key).__name__}"
                _raise_refusal(reason, node.parent or node, node.key)
            if is_plain and isinstance(item, str) and item:
                self.locations.append(StringLocation(item, context, node, key, "value"))
            else:
                self._visit_value(item, node, key, context, depth + 1)

    def _add_text(self, text: str, parent: ContainerNode, key: Any, context: Context) -> None:
        if self._is_request:
            self._check_role(text, parent, key, context)
        is_arguments = rules.is_arguments(context, key)
        if is_arguments and text in self._candidates.too_deep_json:
            _raise_refusal(str(DepthError()), parent, key)
        if is_arguments and (interned := self._candidates.json_strings.get(text)):
            self.locations += (
                StringLocation(interned[string], context, parent, key, slot, offset)
                for offset, string, slot in arguments.iter_strings(text)
            )
        elif text:
            slot: arguments.Slot = "value" if isinstance(parent.container, dict) else "item"
            self.locations.append(StringLocation(text, context, parent, key, slot))

    def _check_member(
        self, node: ContainerNode, key: Any, name: str, object_rules: ObjectRules
    ) -> None:
        context, value = object_rules.context, self._get_converted(node.container[key])
        if refusal := rules.find_refusal(context, object_rules.layout, name, value):
            reason, inner_key = refusal
            path = node.get_path_to(key)
            raise ChatError(
                reason, format_pointer(path if inner_key is None else (*path, inner_key))
            )
        if name in self._watched and not context.is_data:
            self.watched.append(Member(node, key))

    def _check_role(self, text: str, parent: ContainerNode, key: Any, context: Context) -> None:
        is_role = context.field_kind == "role"
        if (is_role or (rules.may_be_role(context, key) and parent.is_nested_item)) and (
            error := brackets.find_role_error(self._matcher, text, must_be_plain=is_role)
        ):
            _raise_refusal(error, parent, key)

    def _check_unknown_type(
        self, value: object, parent: ContainerNode, key: Any, context: Context
    ) -> None:
        if isinstance(value, ConversionError):
            _raise_refusal(str(value), parent, key)
        if context.field_kind != "binary" and not self._has_no_text(value):
            reason = f"cannot look into type {type(value).__name__}; use plain lists and dicts"
            _raise_refusal(reason, parent, key)

    def _has_no_text(self, value: object) -> bool:
        """Bytes count as text in a request, where a template prints them, but not in a dataset."""
        return not self._is_request if isinstance(value, bytes | bytearray) else has_no_text(value)


def _collect_ancestor_ids(values: Sequence[object], containers: list[Any]) -> set[int]:
    """Return the ids of `values`, and of each of `containers` that is an ancestor of one."""
    ids = set(map(id, values))
    for container in reversed(containers):
        for child in container.values() if isinstance(container, dict) else container:
            if id(child) in ids:
                ids.add(id(container))
                break
    return ids


def _raise_refusal(reason: str, parent: ContainerNode, key: Any) -> NoReturn:
    raise ChatError(reason, format_pointer(parent.get_path_to(key)))
