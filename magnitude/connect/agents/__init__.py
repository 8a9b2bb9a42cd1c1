"""One module for each agent."""

from magnitude.connect.agents import claude, cline, codex, hermes, opencode, pi

AGENTS = {
    module.AGENT.name: module.AGENT for module in (pi, opencode, hermes, codex, claude, cline)
}
