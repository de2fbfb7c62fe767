"""The edits of `wlab.v1` that ExperimentService can apply."""

from wlab import where
from wlab.client.fallback.calls import ONLY, ExperimentCalls, require_ids, unsupported
from wlab.client.fallback.tables import matching
from wlab.errors import Refused
from wlab.operations import WEIGHT_OPERATIONS
from wlab.protocol import experiment_service_pb2 as old
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.protocol.spelling import OPERATIONS, SETTINGS, STATISTICS
from wlab.text import count, ranges

_UNCHECKED = f"{ONLY}, so it has not checked this."


class Edits(ExperimentCalls):
    def Edit(self, request: pb.EditRequest) -> pb.Reply:
        if request.HasField("layout_version"):
            raise unsupported("check a layout version")
        if (kind := request.WhichOneof("edit")) in ("undo", "relabel", "fixes", "shrink"):
            raise unsupported("apply fixes" if kind == "fixes" else kind)
        if kind in ("optimizer", "recipe") or request.settings.tags:
            raise unsupported("change dynamic learning rates" if kind == "settings" else f"change the {kind}")
        if request.weights.HasField("weakest"):
            raise unsupported("tell the weakest neurons")
        if request.HasField("weights"):
            return self._edit_weights(request.weights, request.dry_run)
        if request.HasField("samples"):
            return self._deny(request.samples, request.dry_run)
        if request.HasField("restore"):
            return self._restore(request.restore, request.dry_run)
        return self._set(request.settings, request.dry_run)

    def _restore(self, restore: pb.Restore, dry_run: bool) -> pb.Reply:
        if restore.exact:
            raise unsupported("restore with --exact")
        if restore.HasField("step") or restore.HasField("back"):
            raise unsupported("restore to a step")
        number = restore.checkpoint
        server_message = _UNCHECKED
        if not dry_run:
            server_message = self._command(load_checkpoint_operation={"checkpoint_id": number}).message
        return self._reply(
            f"{'Would restore' if dry_run else 'Restored'} checkpoint {number}.", server_message, dry_run=dry_run
        )

    def _set(self, settings: pb.SettingsEdit, dry_run: bool) -> pb.Reply:
        if dry_run:
            raise unsupported("try settings without applying them")
        given = {field.name: value for field, value in settings.ListFields()}
        if "hold" in given:
            raise unsupported("hold the learning rate")
        if "lr_scale" in given:
            raise unsupported("set lr-scale. Set lr")
        if not 0 <= given.get("lr", 0) < 1e30:
            raise Refused(
                f"The learning rate must be a finite number, 0 or more, not {given['lr']:g}.", code="invalid_value"
            )
        server_message = self._change(**{SETTINGS[name]: value for name, value in given.items()}).message
        changes = ", ".join(f"{name.replace('_', '-')}={value}" for name, value in given.items())
        return self._reply(f"Set {changes}.", server_message)

    def _edit_weights(self, edit: pb.WeightEdit, dry_run: bool) -> pb.Reply:
        if edit.HasField("heads"):
            raise unsupported("choose attention heads. Give their neurons")
        name = pb.WeightEdit.Operation.Name(edit.operation).lower()
        if name not in OPERATIONS:
            raise unsupported(f"apply the operation {name!r}")
        selects_neurons = WEIGHT_OPERATIONS[name].accepts("neurons")
        layer = self._layer(edit.layer)
        columns = self._neurons(layer)
        ids = list(edit.neurons.ids)
        if edit.HasField("where"):
            ids = matching(columns, where.NEURON_FIELDS, edit.where)
        elif not edit.HasField("neurons") and selects_neurons:
            if name == "prune":
                raise Refused(f"Say which neurons to remove from layer {layer.layer_id}.", code="missing_argument")
            ids = list(range(layer.neurons_count))
        require_ids(ids, layer)
        if name == "freeze":
            frozen = {i for i, is_frozen in zip(columns["id"], columns["frozen"]) if is_frozen}
            ids = [i for i in dict.fromkeys(ids) if i not in frozen]
        if not ids and selects_neurons:
            return self._reply("No neuron is left to change, so nothing changed.", changed=False, dry_run=dry_run)
        operation = old.WeightOperation(
            op_type=OPERATIONS[name],
            layer_id=layer.layer_id,
            neuron_ids=[old.NeuronId(layer_id=layer.layer_id, neuron_id=i) for i in ids],
            incoming_neuron_id={"layer_id": layer.layer_id, "neuron_id": edit.incoming}
            if edit.HasField("incoming")
            else None,
            override_values=edit.values,
            individual_learning_rate=edit.factor if edit.HasField("factor") else None,
            sorting_statistic_name=STATISTICS.get(edit.statistic, edit.statistic) or None,
            neurons_to_add=edit.count,
        )
        server_message = _UNCHECKED
        if not dry_run:
            request = old.WeightsOperationRequest(weight_operation=operation)
            server_message = self._call("ManipulateWeights", request, old.WeightsOperationResponse).message
        after = layer if dry_run else self._layer(str(layer.layer_id))
        change = pb.LayerChange(
            layer=layer.layer_id,
            name=layer.layer_name,
            neurons=ids,
            neurons_before=layer.neurons_count,
            neurons_after=after.neurons_count,
            inputs_before=layer.incoming_neurons_count,
            inputs_after=after.incoming_neurons_count,
        )
        which = f"neurons {ranges(ids)} of " if ids else ""
        message = f"Applied {name.replace('_', ' ')} to {which}layer {layer.layer_id}."
        return self._reply(message, server_message, layers=[change], dry_run=dry_run)

    def _deny(self, edit: pb.SampleEdit, dry_run: bool) -> pb.Reply:
        if not edit.deny:
            raise unsupported("allow a denied sample again")
        columns = self._samples("train")
        ids = set(matching(columns, where.SAMPLE_FIELDS, edit.where) if edit.HasField("where") else edit.samples.ids)
        if unknown := ids.difference(columns["id"]):
            raise Refused(f"There is no train sample {min(unknown)}.", code="no_such_sample")
        denied = {int(i) for i, is_denied in zip(columns["id"], columns["denied"]) if is_denied}
        if not (new := sorted(ids - denied)):
            return self._reply("No sample is left to deny, so nothing changed.", changed=False, dry_run=dry_run)
        if not dry_run:
            self._command(deny_samples_operation={"sample_ids": sorted(ids | denied)})
        verb = "Would deny" if dry_run else "Denied"
        return self._reply(f"{verb} {count(len(new), 'sample')} ({ranges(new)}).", samples=new, dry_run=dry_run)
