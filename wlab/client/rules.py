"""The client's rules. A file that a rule's edit names is read here, and only its content is sent."""

from __future__ import annotations

from typing import TYPE_CHECKING

from wlab.client import replies
from wlab.client.calls import Calls, build
from wlab.client.id_lists import Ids, id_list
from wlab.client.results import Firing, Reply, Rule
from wlab.errors import Refused
from wlab.protocol import wlab_v1_pb2 as pb

if TYPE_CHECKING:
    from wlab import rules


def file_text_of(rule: rules.Rule) -> str | None:
    if rule.edit is None:
        return None
    row, given = rule.edit
    if row.kind == "recipe":
        from wlab.recipe import config, files

        return config.recipe_of(files.read(given["path"]), given["path"]).text
    if row.kind == "optimizer":
        from wlab.recipe.optimizer_arguments import optimizer, settings_in

        return optimizer(given["optimizer"], settings_in(given["settings"])).get("text")
    typed = next((given[argument.name] for argument in row.arguments if argument.type == "values"), None)
    if typed is None or not typed.lower().endswith(".npy"):
        return None
    from wlab.client.values import parse_values

    return repr(parse_values(typed))


class Rules(Calls):
    def add_rule(self, rule: str) -> Reply:
        """Have the run act by itself whenever a condition holds. `values["id"]` is the rule's.

        run.add_rule("spike => skip")
        """
        from wlab.rules import parse

        parsed = parse(rule)
        return self._change_rules(add=parsed.text, file_text=file_text_of(parsed))

    def remove_rules(self, ids: Ids | None = None) -> Reply:
        """Remove these rules, or all of them if `ids` is None. What they have done stays."""
        if ids is None:
            return self._change_rules(remove_all=True)

        def missing(i: int, size: int) -> Refused:
            return Refused(f"There is no rule {i}. See `wlab rule list`.", code="no_such_rule")

        return self._change_rules(
            remove=id_list(ids, lambda: max((r.id + 1 for r in self.rules()), default=0), missing)
        )

    def _change_rules(self, **fields: object) -> Reply:
        return replies.read(Reply, self._call("ChangeRules", build(pb.RuleChange, **fields), pb.Reply))

    def rules(self) -> list[Rule]:
        return [replies.read(Rule, rule) for rule in self._call("GetRules", pb.RulesRequest(firings=0), pb.Rules).rules]

    def firings(self, last: int = 200) -> list[Firing]:
        """The latest times that a rule has fired, on any branch, oldest first."""
        reply = self._call("GetRules", build(pb.RulesRequest, firings=last), pb.Rules)
        return [replies.read(Firing, firing) for firing in reply.firings]
