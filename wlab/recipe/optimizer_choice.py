"""Turns an optimizer's name, an OptimizationParameters or a TrainConfig into a parameter group's settings."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from wlab.errors import Refused
from wlab.optim.rule_settings import COMMON, RULES, OutOfRange, completed
from wlab.optim.schedules import CURVES, Curve
from wlab.recipe.parsing import XLA_PROGRAM, Fields, Parsed
from wlab.text import suggest

OWN = "file"  # the name that selects the model file's own optimizer
_MDL = (
    "mdl_adagrad_light is not supported, since its formula is not public. "
    "Try ftrl with an l1 penalty, which also drops useless weights."
)
_REFUSED = {"mdl_adagrad_light": _MDL, "user_defined_program": XLA_PROGRAM}
_ALIASES = {
    "sgd": "stochastic_gradient_descent",
    "yogi": "proximal_yogi",
    "adamw": "adam",
    "centred_rms_prop": "centered_rms_prop",
}
NAMES = [*(name for name in RULES if name not in _REFUSED), "sgd", "adamw", OWN]
_ADAMW = {"weight_decay_factor": 0.01, "multiply_weight_decay_factor_by_learning_rate": True}
_SETTING_ALIASES = {
    "learning_rate": "lr",
    "weight_decay": "weight_decay_factor",
    "eps": "epsilon",
    "nesterov": "use_nesterov",
}
_KEYWORDS = {"true": True, "false": False, "none": None, "": None}
_TPU_ONLY = {
    "low_dimensional_packing_status": "it lays out a TPU's memory",
    "hot_id_replication_configuration": "it places rows on a TPU",
    "gradient_accumulation_status": "autograd always sums the gradients of a row within a batch",
}


class Choice(NamedTuple):
    group: dict[str, Any] | None  # a parameter group's settings, with a `schedule` if it has one; None means OWN
    no_effect: dict[str, str]  # the fields that have no effect, and why


def _normalised(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def known_name(name: str) -> str | None:
    """The optimizer that this name refers to, ignoring case and underscores."""
    return next((known for known in (*NAMES, *_ALIASES, *_REFUSED) if _normalised(known) == _normalised(name)), None)


def by_name(name: str, settings: Mapping[str, str]) -> Choice:
    if (known := known_name(name)) is None:
        raise Refused(f"There is no optimizer {name[:60]!r}. {suggest(name, NAMES)}", code="no_such_optimizer")
    if known == OWN:
        if settings:
            raise Refused(
                "The model file's optimizer takes its settings from that file. "
                "`wlab set lr=X` changes its learning rate.",
                code="invalid_optimizer",
            )
        return Choice(None, {})
    rule = _ALIASES.get(known, known)
    given: dict[str, Any] = {}
    if rule == "adam":
        given["bias_correction"] = True
    if known == "adamw":
        given |= _ADAMW
    return Choice(_group(rule, given, settings), {})


def from_file(parsed: Parsed, source: str, settings: Mapping[str, str]) -> Choice:
    try:
        if not parsed.is_train_config:
            return _from_parameters(parsed.fields, settings)
        if parsed.fields["optimizer"] is None:
            raise Refused("It has no optimizer. Add an `optimizer { ... }` block.", code="invalid_optimizer")
        return Choice(_from_train_config(parsed.fields["optimizer"], settings), {})
    except Refused as error:
        raise Refused(f"{source}: {error}", code=error.code) from None


def _learning_rate(fields: Fields) -> tuple[str, Any]:
    return Fields.chosen(fields["learning_rate"] or Fields({}, {}))


def _from_parameters(fields: Fields, settings: Mapping[str, str]) -> Choice:
    rule, own = fields.chosen(RULES.keys() | _REFUSED)
    if not rule:
        raise Refused("It chooses no optimizer. Add a block such as `adagrad {}`.", code="invalid_optimizer")
    given = own.defaults | own
    no_effect = {name: why for name, why in _TPU_ONLY.items() if name in fields}
    if given.pop("allow_zero_accumulator", False):
        no_effect["allow_zero_accumulator"] = "TensorFlow ignores it too"
    kind, rate = _learning_rate(fields)
    if rule in ("frequency_estimator", "assign"):
        if kind:
            no_effect["learning_rate"] = f"{rule} has no learning rate"
    elif kind == "constant":
        given["lr"] = rate
    elif kind:
        given["tag"] = rate["tag"]
    elif rule not in _REFUSED and not has_lr(settings):
        raise Refused("It has no learning rate. Add `learning_rate { constant: 0.01 }`.", code="invalid_optimizer")
    for name in ("clipping_limits", "gradient_clipping_limits"):
        given[name] = (fields[name]["lower"], fields[name]["upper"]) if fields[name] else None
    given |= {name: fields[name] for name in _ADAMW}
    if (quantization := fields["simulated_quantization"]) is not None and quantization["enabled"]:
        limits = quantization["clipping_limits"] or {}
        given["simulated_quantization"] = (limits.get("lower"), limits.get("upper"), quantization["num_buckets"])
    elif quantization is not None:
        no_effect["simulated_quantization"] = "it is not enabled"
    try:
        return Choice(_group(rule, given, settings), no_effect)
    except Refused as error:
        if not isinstance(error.__context__, OutOfRange) or error.__context__.value != 0:
            raise
        raise Refused(
            f"{error} In an OptimizationParameters, a number that is left out is 0.", code=error.code
        ) from None


def _from_train_config(fields: Fields, settings: Mapping[str, str]) -> dict[str, Any]:
    name, own = fields.chosen(("rms_prop_optimizer", "momentum_optimizer", "adam_optimizer"))
    if not name:
        raise Refused(
            "Its optimizer block needs a rms_prop_optimizer, momentum_optimizer or adam_optimizer.",
            code="invalid_optimizer",
        )
    kind, rate = _learning_rate(own)
    if not kind:
        raise Refused(
            f"{name} needs a learning_rate with a constant_learning_rate, {', '.join(CURVES)}.",
            code="invalid_optimizer",
        )
    renamed = {"momentum_optimizer_value": "momentum", "decay": "rho", "epsilon": "epsilon"}
    given = {new: own[old] for old, new in renamed.items() if old in own.defaults}
    rule = name.removesuffix("_optimizer")
    rate = rate.defaults | rate
    if rule == "adam":
        given["bias_correction"] = True
    if kind not in CURVES or has_lr(settings):
        return _group(rule, given | {"lr": rate.get("learning_rate", 0.0)}, settings)
    if "schedule" in rate:
        rate["schedule"] = [(entry["step"], entry["learning_rate"]) for entry in rate["schedule"]]
    try:
        curve = CURVES[kind](**rate)
    except ValueError as error:
        raise Refused(f"{kind}: {error}", code="invalid_optimizer") from None
    return _group(rule, given | {"lr": curve(0)}, settings) | {"schedule": (kind, asdict(curve))}


def schedule_of(group: Mapping[str, Any]) -> Curve | None:
    """The group's learning rate schedule, if a recipe gave it one."""
    return CURVES[group["schedule"][0]](**group["schedule"][1]) if "rule" in group and "schedule" in group else None


def has_lr(settings: Mapping[str, str]) -> bool:
    """Whether the typed settings include a learning rate."""
    return "lr" in map(_key, settings)


def _key(typed: str) -> str:
    key = typed.strip().lower().replace("-", "_")
    return _SETTING_ALIASES.get(key, key)


def _value(key: str, text: str) -> Any:
    words = [word.strip().lower() for word in text.strip("()[] ").split(",")]
    try:
        values = [_KEYWORDS[word] if word.isalpha() or not word else float(word) for word in words]
    except (KeyError, ValueError):
        raise Refused(
            f"{key} must be a finite number, true or false, or limits like -1,1, not {text[:60]!r}.",
            code="invalid_optimizer",
        ) from None
    if key == "tag" and isinstance(values[0], float) and values[0].is_integer():
        return int(values[0])
    return values[0] if len(values) == 1 else tuple(values)


def _group(rule: str, given: dict[str, Any], settings: Mapping[str, str]) -> dict[str, Any]:
    if rule in _REFUSED:
        raise Refused(_REFUSED[rule], code="invalid_optimizer")
    given = given | {_key(key): _value(_key(key), text) for key, text in settings.items()}
    if "keep_weights" in RULES[rule].settings:  # without it, the first update would discard the trained weights
        if given.get("keep_weights") is False:
            raise Refused(
                f"Without keep_weights, {rule} would wipe the model's weights. Leave that setting out.",
                code="invalid_optimizer",
            )
        given["keep_weights"] = True
    if "initial_slots" in given:
        raise Refused("Set initial optimizer state by its name, as in accumulators=0.5.", code="invalid_optimizer")
    given["initial_slots"] = {name: given.pop(name) for name in RULES[rule].slots if name in given}
    try:
        return completed(rule, given)
    except ValueError as error:
        raise Refused(str(error), code="invalid_optimizer") from None


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A rule's own settings, and the common ones that are in use."""
    rule_settings = RULES[group["rule"]]
    common = {name: group[name] for name in COMMON if name not in ("tag", "initial_slots") and group[name]}
    starts = {name: start for name, start in group["initial_slots"].items() if start != rule_settings.slots.get(name)}
    return {name: group[name] for name in rule_settings.settings} | common | starts


def in_words(settings: Mapping[str, Any]) -> str:
    """The settings as the user would type them. Those that are off are left out."""

    def word(value: Any) -> str:
        if isinstance(value, tuple | list):
            return ",".join(map(word, value))
        return f"{value:g}" if isinstance(value, float) else str(value).lower()

    return " ".join(f"{name}={word(value)}" for name, value in settings.items() if value)


def title(group: Mapping[str, Any]) -> str:
    return f"{group['rule']} ({words})" if (words := in_words(settings_of(group))) else str(group["rule"])


def describe_lr(group: Mapping[str, Any]) -> str:
    dynamic = "" if group["tag"] is None else f", until `wlab set lr.{group['tag']}=X` changes it"
    return f"{schedule_of(group) or format(group['lr'], 'g')}{dynamic}"
