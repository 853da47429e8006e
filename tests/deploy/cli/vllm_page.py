"""The tables of commands and flags in docs/from-vllm.md, from the advice that errors give. Run this to update them."""

from baton_deploy.cli.vllm_flags import COMMAND_ADVICE, VLLM_FLAGS
from tests.deploy.configuration_page import as_markdown, with_table
from tests.deploy.environments import ROOT

PAGE = ROOT / "docs" / "from-vllm.md"
_HEADER = ["| vLLM | In Baton |", "|---|---|"]


def with_real_tables(page):
    commands = [f"| `vllm {name}` | {advice} |" for name, advice in COMMAND_ADVICE.items()]
    flags = [f"| `{'`, `'.join(flag.names)}` | {as_markdown(flag.advice)} |" for flag in VLLM_FLAGS]
    return with_table(with_table(page, "Commands", _HEADER + commands), "Flags that differ", _HEADER + flags)


if __name__ == "__main__":
    PAGE.write_text(with_real_tables(PAGE.read_text()))
