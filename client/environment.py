"""Changes to this process's environment that can be taken back."""

import os


class Environment:
    def __init__(self) -> None:
        self._originals: dict[str, str | None] = {}
        self._written: dict[str, str] = {}

    def set(self, name: str, value: str) -> None:
        found = os.environ.get(name)
        self._originals.setdefault(name, found)
        self._written[name] = value
        if found != value:
            os.environ[name] = value

    def set_default(self, name: str, value: str) -> None:
        if name not in os.environ:
            self.set(name, value)

    def is_as_written(self) -> bool:
        return all(os.environ.get(name) == value for name, value in self._written.items())

    def restore(self) -> None:
        """Undo the changes, unless the program has set one of the variables and so relies on them."""
        if any(os.environ.get(name, value) != value for name, value in self._written.items()):
            self._originals.clear()
        self._written.clear()
        while self._originals:
            name, value = self._originals.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
