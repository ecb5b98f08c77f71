"""The location of a string in a row."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .arguments import Slot
from .rules import Context


class ContainerNode:
    """A container that the traversal has entered. The root is a list that holds only the row."""

    __slots__ = ("container", "key", "message_number", "parent", "path_length")

    def __init__(
        self, container: Any, parent: ContainerNode | None, key: Any, message_number: int
    ) -> None:
        self.container = container
        self.parent = parent
        self.key = key  # its key or index in the parent
        self.message_number = message_number  # 1-based; 0 outside any message
        length = parent.path_length + 1 if parent else 0  # approximate characters
        self.path_length: int = length + len(key) if isinstance(key, str) else length

    @property
    def is_nested_item(self) -> bool:
        """Whether the container is an item of a list, and not the row itself."""
        return isinstance(self.key, int) and bool(self.parent and self.parent.parent)

    def get_path_to(self, key: Any) -> tuple[Any, ...]:
        """Return the keys and indices from the row down to this container's `key`."""
        path = []
        node = self
        while node.parent:
            path.append(key)
            node, key = node.parent, node.key
        return tuple(reversed(path))


class StringLocation:
    """One string in a row: a value, a key, or either of those inside arguments in JSON text."""

    __slots__ = ("context", "is_key", "key", "node", "offset", "slot", "text")

    def __init__(
        self,
        text: str,
        context: Context,
        node: ContainerNode,
        key: Any,
        slot: Slot,
        offset: int = 0,
    ) -> None:
        self.text = text
        self.context = context
        self.node = node
        self.key = key  # its key or index in `node.container`
        self.slot = slot
        self.is_key = slot == "key"
        self.offset = offset  # its index in the enclosing JSON text, or 0 if there is none

    @property
    def path(self) -> tuple[Any, ...]:
        return self.node.get_path_to(self.key)


def format_pointer(path: Iterable[object]) -> str:
    """Return `path` as a JSON Pointer."""
    return "".join(["/" + str(key).replace("~", "~0").replace("/", "~1") for key in path])


def format_dotted_path(path: Iterable[object]) -> str:
    """Return the string keys of `path`, joined by dots. List indices are omitted."""
    return ".".join(key for key in path if isinstance(key, str))


class RowTree(NamedTuple):
    """The part of a row that the traversal has entered."""

    root: ContainerNode
    converted: list[ContainerNode]  # dicts converted from other objects, such as Pydantic models

    @classmethod
    def from_row(cls, row: Any) -> RowTree:
        return tuple.__new__(cls, (ContainerNode([row], None, None, 0), []))


class Member(NamedTuple):
    """A member of an object in a request, outside data such as arguments and schemas."""

    node: ContainerNode
    key: str

    @property
    def container(self) -> Any:
        return self.node.container

    @property
    def pointer(self) -> str:
        return format_pointer(self.node.get_path_to(self.key))
