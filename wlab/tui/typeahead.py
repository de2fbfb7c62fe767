"""Lets each key take effect before the next is delivered.

Textual sends a key to whatever has the focus when it arrives. Over a slow link keys arrive in bursts, so the text
after `/` would reach the pane as commands, because the prompt is not open yet.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from textual import events
from textual.app import App
from textual.screen import ModalScreen

_POLL_SECONDS = 0.002
_MAX_POLLS = 150


class Typeahead:
    def __init__(self, app: App[Any], deliver: Callable[[events.Event], Awaitable[None]]) -> None:
        self._app = app
        self._deliver = deliver
        self._keys: deque[events.Key] = deque()
        self._task: asyncio.Task[None] | None = None
        self._due: events.Key | None = None

    @property
    def busy(self) -> bool:
        return self._task is not None

    async def take(self, key: events.Key) -> None:
        """Call from the app's `on_event`, for each key that the terminal sends."""
        if self._task is not None and key is not self._due:
            self._keys.append(key)
            return
        self._due = None
        await self._deliver(key)
        self._task = asyncio.create_task(self._release_next())

    async def _release_next(self) -> None:
        for _ in range(_MAX_POLLS):
            await asyncio.sleep(_POLL_SECONDS)
            if not self._app.screen_stack or self._settled():
                break
        if self._keys:
            key = self._keys.popleft()
            self._due = events.Key(key.key, key.character)
            self._app.post_message(self._due)
        else:
            self._task = None

    def _settled(self) -> bool:
        screen = self._app.screen
        if screen.focused is None:
            return not isinstance(screen, ModalScreen)
        return not any(node.message_queue_size for node in screen.focused.ancestors_with_self)
