"""Cache the contexts that `context.py` derives, since requests and rows repeat the same few paths.

An object's context depends only on its parent's context and its `Layout`, and a member's on those
and its key. So the first `{"role": "user", "content": ...}` in a list of messages runs the rules,
and each later one, in any request, takes two dictionary lookups.
"""

from functools import lru_cache
from typing import NamedTuple

from .context import Context, Layout, enter_member, enter_object
from .fields import normalize_key
from .selector import Selector
from .treatment import is_arguments, may_be_role

# Keys, roles and types are client text, so their number and their length are bounded.
_MAX_OBJECT_COUNT, _MAX_MEMBER_COUNT = 256, 64
_MAX_CHARACTERS = 64


class MemberRules(NamedTuple):
    """The results of the rules for one key of an object."""

    name: str  # the normalized key
    context: Context  # of its value
    key_context: Context
    is_plain: bool  # a string under this key is neither a role nor JSON arguments


class ObjectRules:
    """The results of the rules for every object with the same context and layout."""

    def __init__(self, context: Context, layout: Layout, is_top: bool, selector: Selector) -> None:
        self.context, self.layout = context, layout
        self.members: dict[object, MemberRules] = {}  # by key; `add_member` fills it
        self._is_top, self._selector = is_top, selector
        self._interned: dict[Context, Context] = {}

    def add_member(self, key: object) -> MemberRules:
        context = self.context
        selection = self._selector.select_member(context, key)
        inner = enter_member(context, self.layout, key, self._is_top, selection)
        # A key has its object's field kind, but is selected with its value.
        key_context = Context(context.field_kind, context.role, False, *inner[3:])
        is_special = (
            inner.field_kind == "role" or may_be_role(inner, key) or is_arguments(inner, key)
        )
        # An object may have a million keys, which must not each keep two contexts.
        inner, key_context = (self._interned.setdefault(c, c) for c in (inner, key_context))
        member = MemberRules(normalize_key(key), inner, key_context, not is_special)
        if _is_cacheable(key):
            if len(self.members) >= _MAX_MEMBER_COUNT:
                self.members.clear()
            self.members[key] = member
        return member


class RuleCache:
    """The `ObjectRules` of requests or of rows, for the dotted paths that `selector` names."""

    def __init__(self, is_request: bool, selector: Selector) -> None:
        self._is_request, self._selector = is_request, selector
        self._objects: dict[tuple[Context, Layout, bool, bool], ObjectRules] = {}

    def get_object_rules(
        self, context: Context, layout: Layout, is_top: bool, is_item: bool
    ) -> ObjectRules:
        key = context, layout, is_top, is_item
        if not (object_rules := self._objects.get(key)):
            inner = enter_object(context, layout, self._is_request, is_item)
            object_rules = ObjectRules(inner, layout, is_top, self._selector)
            if all(map(_is_cacheable, (context.role or "", *layout.roles, *layout.types))):
                if len(self._objects) >= _MAX_OBJECT_COUNT:
                    self._objects.clear()
                self._objects[key] = object_rules
        return object_rules


@lru_cache(maxsize=32)
def get_rule_cache(is_request: bool, selector_names: frozenset[str]) -> RuleCache:
    """Return the cache that cleaners share if their selectors have the same `names`."""
    return RuleCache(is_request, Selector(fields=selector_names))


def _is_cacheable(text: object) -> bool:
    return type(text) is str and len(text) <= _MAX_CHARACTERS
