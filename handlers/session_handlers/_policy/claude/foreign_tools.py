"""Rules for the tools of Claude Code that a session does not have."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from attrs import field, frozen

from ..agents import JsonObject, allows_inline_agents, iter_agents
from ..errors import PolicyError
from ..rules import Rule

SUBAGENT_TOOLS = ("Agent", "Task")
FOREIGN_TOOLS = (
    *SUBAGENT_TOOLS,
    *("Artifact", "AskUserQuestion", "BashOutput", "Cd", "CronCreate", "CronDelete", "CronList", "EndConversation"),
    *("EnterPlanMode", "EnterWorktree", "ExitPlanMode", "ExitWorktree", "KillBash", "KillShell", "LSP", "Monitor"),
    *("ListMcpResourcesTool", "PowerShell", "ReadMcpResourceTool", "SendMessage", "Skill", "SlashCommand"),
    *("TaskCreate", "TaskGet", "TaskList", "TaskOutput", "TaskStop", "TaskUpdate", "TodoRead", "TodoWrite"),
    *("ToolSearch", "Workflow"),
)


@frozen
class ForeignToolRule(Rule):
    """Restricts every call of a custom tool with the name of a tool of Claude Code. An agent need not have one."""

    subagent_glob: str | None = field(default=None, kw_only=True)
    """The names of the subagents that the rule restricts."""


def check_subagent_rules(rules: Iterable[Rule], agent: JsonObject, unenforced: Collection[str]) -> None:
    """Raise `PolicyError` if `agent` can start a restricted subagent, which the server does without asking."""
    for rule in rules:
        if isinstance(rule, ForeignToolRule) and rule.subagent_glob and rule.pattern not in unenforced:
            names = [member.get("name") or "" for member in iter_agents(agent) if member is not agent]
            if allows_inline_agents(agent) or any(fnmatchcase(name, rule.subagent_glob) for name in names):
                raise PolicyError(
                    f"The rule {rule.pattern}({rule.subagent_glob}) cannot be enforced: the server starts subagents "
                    "without asking. Remove such subagents and inline agents from the agent's `multiagent`, or accept "
                    f'the gap with unenforced=["{rule.pattern}"].'
                )
