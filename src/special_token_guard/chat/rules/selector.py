"""The options `trusted_roles`, `fields` and `allow`, applied to a `Context`."""

from collections.abc import Collection, Iterable, Mapping

from .context import Context
from .fields import KNOWN_ROLES, canonicalize_role


class Selector:
    """The caller's choice of strings to clean. Each name is a role or a dotted path."""

    def __init__(
        self,
        trusted_roles: Iterable[str] = (),
        fields: Iterable[str] = (),
        allow: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self.fields = tuple(dict.fromkeys(fields))
        self._trusted_roles = set(map(canonicalize_role, trusted_roles)) - {""}
        self._allow = allow or {}
        self.names = frozenset((*self.fields, *self._allow))
        self._paths = {
            name[: dot + 1]
            for name in self.names
            for dot, character in enumerate(name)
            if character == "."
        }

    def is_exempt(self, context: Context) -> bool:
        if self._trusted_roles and canonicalize_role(context.role or "") in self._trusted_roles:
            return True
        return bool(self.fields) and not any(_is_selected(name, context) for name in self.fields)

    def get_allowed_tokens(self, context: Context) -> Collection[str]:
        if not self._allow:
            return ()
        return {
            token
            for name, tokens in self._allow.items()
            if _is_selected(name, context)
            for token in tokens
        }

    def select_member(self, context: Context, key: object) -> tuple[str | None, tuple[str, ...]]:
        """Return the `path` and `names` of the context under `key`."""
        if not self.names or context.path is None:
            return None, context.names
        if not isinstance(key, str):
            return context.path, context.names
        path = f"{context.path}{key}."
        reached = tuple(name for name in self.names if path.startswith(name + "."))
        return path if path in self._paths else None, reached or context.names


def _is_selected(name: str, context: Context) -> bool:
    return name in context.names or (
        context.role is not None and canonicalize_role(name) == canonicalize_role(context.role)
    )


def is_in_scopes(name: str, scopes: Iterable[str]) -> bool:
    """Whether `name` selects any of `scopes`, the roles and dotted paths of some rows."""
    role = canonicalize_role(name)
    return any(
        f"{scope}.".startswith(f"{name}.")
        or (role in KNOWN_ROLES and role == canonicalize_role(scope))
        for scope in scopes
    )
