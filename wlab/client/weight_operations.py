"""The client's weight operations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from wlab.client.calls import Calls, Safeguards, build, checked, flattened
from wlab.client.id_lists import Ids
from wlab.client.results import Reply
from wlab.errors import UsageError
from wlab.operations import WEIGHT_OPERATIONS, Operation
from wlab.parsing import parse_share, parse_share_or_count, shape_of
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.text import suggest

if TYPE_CHECKING:
    from typing_extensions import Unpack


class WeightOperations(Calls):
    def operate(
        self,
        operation: str,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        weakest: str | float | None = None,
        **arguments_and_safeguards: Any,
    ) -> Reply:
        """Apply any weight operation, by its name in `wlab.operations.WEIGHT_OPERATIONS`.

        Choose the neurons with one of `neurons`, `where` and `heads`, or give none of them to edit the whole layer.
        The other keywords are the operation's own arguments, and the safeguards that every edit takes: `dry_run`,
        `layout_version` and `request_id`.

            run.operate("rate", 3, where="trigger_rate < 0.05", factor=10, dry_run=True)
        """
        if operation not in WEIGHT_OPERATIONS:
            raise UsageError(
                f"There is no weight operation {operation!r}. {suggest(operation, WEIGHT_OPERATIONS)}",
                code="no_such_command",
            )
        row = WEIGHT_OPERATIONS[operation]
        _check_selection(row, neurons=neurons, where=where, heads=heads, weakest=weakest)
        if weakest is not None:
            parse_share_or_count(weakest, "--weakest")
        keywords: Any = arguments_and_safeguards
        fields: dict[str, Any] = {}
        for argument in row.arguments:
            value = keywords.pop(argument.name, None)
            if value is not None and argument.type == "values":
                fields |= {argument.field: flattened(value), "shape": shape_of(value)}
            elif value is not None:
                fields[argument.field] = value
            elif argument.required:
                raise UsageError(
                    f"The operation {operation!r} needs `{argument.name}`. {argument.help}", code="missing_argument"
                )
        edit = build(
            pb.WeightEdit,
            operation=operation.upper(),
            layer=str(layer),
            neurons=self._neuron_ids(layer, neurons),
            where=checked(where, neurons=True),
            heads=self._neuron_ids(layer, heads, heads=True),
            weakest=None if weakest is None else str(weakest),
            **fields,
        )
        return self._edit(keywords, weights=edit)

    def freeze(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        bias: bool = False,
        weights: bool = False,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Keep neurons bit-identical. With `bias`, `weights` or `incoming`, only that part of each is frozen."""
        only_weights = weights or incoming is not None
        if bias and only_weights:
            raise UsageError(
                "`bias` cannot be combined with `weights` or `incoming`. Give none of them to freeze whole neurons.",
                code="conflicting_options",
            )
        if only_weights:
            return self.operate(
                "freeze_incoming", layer, neurons, where=where, heads=heads, incoming=incoming, **safeguards
            )
        return self.operate("freeze_bias" if bias else "freeze", layer, neurons, where=where, heads=heads, **safeguards)

    def unfreeze(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Lift every kind of freeze. With `incoming`, unfreeze only the weights that read that neuron."""
        return self.operate("unfreeze", layer, neurons, where=where, heads=heads, incoming=incoming, **safeguards)

    def lr(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        factor: float,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Set the learning rate factor of these neurons. 1 is normal."""
        return self.operate(
            "rate", layer, neurons, where=where, heads=heads, incoming=incoming, factor=factor, **safeguards
        )

    def zero(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Set the weights and biases of neurons to zero. With `incoming`, zero only the weights that read it."""
        return self.operate("zero", layer, neurons, where=where, heads=heads, incoming=incoming, **safeguards)

    def reinit(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Give neurons new random weights. This revives dead ones."""
        return self.operate("reinit", layer, neurons, where=where, heads=heads, **safeguards)

    def override(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        weights: Any = None,
        biases: Any = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Write a row of `weights`, or one of `biases`, for each neuron in the order given.

        A flat list has the rows one after the other. An array must have the neurons on its first axis.
        """
        if (weights is None) == (biases is None):
            raise UsageError("Give either weights or biases.", code="conflicting_options")
        if weights is None:
            return self.operate("override_biases", layer, neurons, biases=biases, **safeguards)
        return self.operate("override_weights", layer, neurons, weights=weights, **safeguards)

    def prune(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        weakest: str | float | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Remove neurons, and everything that is coupled to them. `weakest` is a share such as "25%", or a count."""
        return self.operate("prune", layer, neurons, where=where, heads=heads, weakest=weakest, **safeguards)

    def shrink(
        self,
        *,
        flops: str | float | None = None,
        params: str | float | None = None,
        steps: int = 0,
        round: int | None = None,
        keep: str | int | Iterable[str | int] = (),
        max_drop: float | None = None,
        uniform: bool = False,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Bring the model to a share of its FLOPs or parameters, such as "33%" or 0.33, over so many training steps.

        It returns when that is done. Meanwhile, `status().shrink` has the progress.

            reply = run.shrink(flops="33%", steps=400, keep=["conv1"])
            print(reply.values["accuracy_before"], reply.values["accuracy"])
        """
        if (flops is None) == (params is None):
            raise UsageError(
                "Say how small the model is to be with one of --flops and --params, as in --flops 50%.",
                code="missing_argument" if flops is None else "conflicting_options",
            )
        shrink = build(
            pb.Shrink,
            flops=None if flops is None else parse_share(flops, "--flops"),
            params=None if params is None else parse_share(params, "--params"),
            steps=steps,
            round=round,
            keep=[str(keep)] if isinstance(keep, str | int) else list(map(str, keep)),
            max_drop=max_drop,
            uniform=uniform,
        )
        return self._edit(safeguards, shrink=shrink)

    def cancel_shrink(self, **safeguards: Unpack[Safeguards]) -> Reply:
        """End the shrink that is under way, at the size that it has reached."""
        return self._edit(safeguards, shrink=pb.Shrink(cancel=True))

    def grow(self, layer: int | str, count: int, **safeguards: Unpack[Safeguards]) -> Reply:
        """Append neurons. The model's outputs stay the same."""
        return self.operate("grow", layer, count=count, **safeguards)

    def sort(self, layer: int | str, by: str, **safeguards: Unpack[Safeguards]) -> Reply:
        """Reorder a layer by a column of `neurons`, highest first. The model's outputs stay the same."""
        return self.operate("sort", layer, by=by, **safeguards)


def _check_selection(operation: Operation, **selectors: object) -> None:
    given = [name for name, value in selectors.items() if value is not None]
    if len(given) > 1:
        raise UsageError(
            f"Choose the neurons with `{given[0]}` or with `{given[1]}`, not both.", code="conflicting_options"
        )
    if given and not operation.accepts(given[0]):
        raise UsageError(
            f"The operation {operation.name!r} does not take `{given[0]}`. Leave it out.", code="conflicting_options"
        )
