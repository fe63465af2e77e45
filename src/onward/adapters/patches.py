"""Puts code around the methods of another library's objects, for the length of one fit."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """Changes objects, never their classes, and undoes all changes when it is closed.

    A method is wrapped as the object has it, so a subclass's own version still runs.
    """

    def set(self, owner: object, name: str, value: object) -> None:
        """Give the object an attribute of its own."""
        self.callback(_put_back, owner, name, vars(owner).get(name, _ABSENT))
        vars(owner)[name] = value

    def around(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Have calls of a method go to `wrapper`, with the method as its first argument."""
        self.set(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def before(self, owner: object, name: str, hook: Callable[[], object]) -> None:
        """Call `hook` before each call of a method."""

        def wrapper(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            hook()
            return method(*arguments, **keywords)

        self.around(owner, name, wrapper)

    def after(self, owner: object, name: str, hook: Callable[[Any], object]) -> None:
        """Call `hook` with what each call of a method returns."""

        def wrapper(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            hook(result)
            return result

        self.around(owner, name, wrapper)

    def within(
        self,
        owner: object,
        name: str,
        context: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        """Make each call of a method within a context."""

        def wrapper(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            with context():
                return method(*arguments, **keywords)

        self.around(owner, name, wrapper)


def _put_back(owner: object, name: str, value: object) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
