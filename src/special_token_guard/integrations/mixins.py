"""Add a mixin to an instance of a class that is known only at run time.

The subclass has the name and the module of its base, because `save_pretrained` writes those to the
files that `AutoTokenizer` reads. `pickle` cannot import such a class by name, so an instance is
pickled as its mixin, its base class and its state.
"""

from functools import cache
from typing import Any, SupportsIndex


class Mixin:
    """The base of each class that `build_subclass` accepts as `mixin`."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return create_instance, type(self).__bases__, self.__getstate__()


@cache
def build_subclass(mixin: type, base: type) -> type:
    namespace: dict[str, object] = {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        # `copyreg` would add this at the first pickling, and `datasets` hashes the class by value.
        "__slotnames__": [],
    }
    return type(base.__name__, (mixin, base), namespace)


def create_instance(mixin: type, base: type) -> Any:
    """Return an instance with no attributes. Pickles refer to this function by name."""
    return object.__new__(build_subclass(mixin, base))


def get_base_class(instance: object) -> type:
    """Return the class of `instance` without its mixin."""
    return type(instance).__bases__[1] if isinstance(instance, Mixin) else type(instance)
