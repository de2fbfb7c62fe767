"""A request to change the run, as a value that can be previewed, tried or applied."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from wlab.client.api import Client
from wlab.client.results import Reply
from wlab.operations import Operation


@dataclass(frozen=True)
class Request:
    """A call of a client's method. Calling the request sends it.

    `operation` is the request's row in the table of operations, which decides whether `T` tries it. It is None only
    for a request that is not an edit, such as a pause or a watchpoint. It has no default, so it cannot be forgotten.
    """

    title: str
    operation: Operation | None
    method: Callable[..., Reply]  # a bound method of the client
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, **safeguards: Any) -> Reply:
        return self.method(**self.arguments, **safeguards)

    @property
    def can_be_tried(self) -> bool:
        return self.operation is not None and self.operation.can_be_tried

    def with_arguments(self, **arguments: Any) -> "Request":
        return replace(self, arguments={**self.arguments, **arguments})

    def send_through(self, client: Client) -> None:
        """Make the same call on another client, as `Client.try_edit` requires."""
        getattr(client, self.method.__name__)(**self.arguments)


def weight_request(client: Client, title: str, operation: Operation, **arguments: Any) -> Request:
    return Request(title, operation, client.operate, {"operation": operation.name, **arguments})
