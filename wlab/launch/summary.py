"""The start-up summary's rows: what wlab found in the model file or the script, and under which name."""

from wlab.engine.data.dataset import DataSource
from wlab.engine.training.state import State
from wlab.launch.model_file import ModelFile
from wlab.recipe import optimizer_choice
from wlab.surgery.layers import ModelGroup, class_of, unwrap
from wlab.surgery.optimizers.combined import parts_of
from wlab.text import count, listed


def of_model_file(file: ModelFile, state: State, ranks: int) -> dict[str, str]:
    def named(part: str, what: str) -> str:
        return f"{what}, from `{file.names[part]}`" if part in file.names else what

    schedule = state.schedule
    rows = {
        "model": named("model", _model(state)),
        "train": named("train_data", _data(state.train.source)),
        "eval": named("eval_data", _data(state.samples["eval"].source)) if "eval" in state.samples else "none",
        "loss": named("step" if file.step else "loss", state.task.loss_name),
    }
    optimizers = [optimizer_choice.title(group) for group in state.optimizers.groups]
    if schedule.own_trains:
        own = type(state.optimizers.own).__name__
        optimizers.insert(0, named("optimizer", own if file.optimizer else f"{own} (default)"))
    rows["optimizer"] = "; ".join(optimizers)
    if recipe := state.recipe.recipe:
        rows["recipe"] = f"{listed(list(recipe.fields)) or 'the defaults'}; see `wlab config show`"
    if curve := optimizer_choice.schedule_of(schedule.lead):
        rows["schedule"] = str(curve)
    if file.scheduler is not None and schedule.own_trains:
        rows["scheduler"] = named("scheduler", f"{type(file.scheduler).__name__}, each {schedule.interval}")
    if file.metrics:
        rows["metrics"] = ", ".join(file.metrics)
    settings = f"lr {schedule.rate:.4g}, batch size {state.settings.batch_size}, seed {state.seed}, on {state.device}"
    rows["settings"] = f"{settings}, on {ranks} ranks" if ranks > 1 else settings
    return rows


def of_own_loop(state: State) -> dict[str, str]:
    optimizers = parts_of(state.network.optimizer if state.has("network") else state.optimizer)
    described = (f"{type(o).__name__}, lr {float(o.param_groups[0]['lr']):.4g}" for o in optimizers)
    only = f"{type(optimizers[0]).__name__}, lr {state.schedule.rate:.4g}"
    optimizer = "; ".join(described) if len(optimizers) > 1 else only
    return {"model": _model(state), "train": _data(state.train.source), "optimizer": optimizer}


def _model(state: State) -> str:
    model = unwrap(state.task.model, checked=False)
    name = " and ".join(model) if isinstance(model, ModelGroup) else class_of(model).__name__
    layers = count(len(state.layers), "layer") if state.has("network") else "not traced"
    described = f"{name}, {layers}, {count(state.count_parameters(), 'parameter')}"
    return f"{described}, sharded" if state.sharded else described


def _data(source: DataSource) -> str:
    size = source.stream or count(source.size, "sample")
    return f"{size}, {count(source.workers, 'worker')}" if source.workers else size
