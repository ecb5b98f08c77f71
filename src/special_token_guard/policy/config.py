"""The validated options of the proxy, the middleware and the adapters."""

from dataclasses import dataclass, fields
from typing import Any, Self

from ..core.errors import OptionError
from ..guard import Guard
from ..options import MAX_BODY_BYTES
from ..shortcuts import get_guard


class _Config:
    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Self:
        """Remove this class's fields from the validated `options`, and build an instance."""
        names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
        return cls(**{name: options.pop(name) for name in names if name in options})


@dataclass(frozen=True)
class PolicyConfig(_Config):
    """What to do with a request that holds tokens."""

    mode: str = "reversible"
    trusted_roles: tuple[str, ...] = ()
    raw_prompts: str = "refuse"
    quote: bool = False
    scrub_replies: bool = False


@dataclass(frozen=True)
class Limits(_Config):
    """Which request bodies are read, and up to what size."""

    exempt: tuple[str, ...] = ()
    max_body: int = MAX_BODY_BYTES

    def __post_init__(self) -> None:
        for path in self.exempt:
            if not path.startswith("/"):
                raise OptionError(f"an exempt path must start with '/', got {path!a}")

    def is_exempt(self, raw_path: bytes) -> bool:
        """Whether `raw_path` is exempt. It is not decoded, since servers decode differently."""
        return raw_path.decode(errors="surrogateescape") in self.exempt


def build_guard(guard: Guard | None = None, model: Any = None, **options: Any) -> Guard:
    """Return `guard`, or build one from `model` and `options`."""
    if guard is None:
        return get_guard(options) if model is None else Guard.from_model(model, **options)
    if options or model is not None:
        raise OptionError(f"pass either guard= or {min(options, default='model')}=, not both")
    return guard
