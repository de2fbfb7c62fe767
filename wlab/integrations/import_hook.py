"""Calls a function once a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `then(module)` once: now if the module is imported, and otherwise when its import ends.

    What `then` raises reaches the import statement. `close` gives up waiting.
    """

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then, self._waiting = name, then, True
        module = sys.modules.get(name)
        spec = getattr(module, "__spec__", None)
        if module is None:
            sys.meta_path.insert(0, self)
        elif isinstance(spec, ModuleSpec) and getattr(spec, "_initializing", False):
            self._wait_for_end_of_import(spec)
        else:
            self._imported(module)

    def close(self) -> None:
        self._waiting = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):  # a plain folder of that name has no loader
                    spec.loader = _Loader(spec, self._imported)
                return spec  # type: ignore[no-any-return]
        return None

    def _wait_for_end_of_import(self, spec: ModuleSpec) -> None:
        """For a module whose loader is already running, as tensorboardX's is when it imports torch.

        The only sign of the end is that importlib clears the spec's `_initializing`.
        """
        plain = type(spec)

        def set_attribute(_: ModuleSpec, name: str, value: object) -> None:
            plain.__setattr__(spec, name, value)
            if name == "_initializing" and not value:
                object.__setattr__(spec, "__class__", plain)
                if module := sys.modules.get(self._name):
                    self._imported(module)

        spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})

    def _imported(self, module: ModuleType) -> None:
        if self._waiting:
            self.close()
            self._then(module)


class _Loader:
    """Stands in for a spec's loader until the module runs, so that the module never sees it."""

    def __init__(self, spec: Any, then: Callable[[ModuleType], None]) -> None:
        self._spec, self._loader, self._then = spec, spec.loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._then(sys.modules.get(self._spec.name, module))  # a module may put another object in its place
