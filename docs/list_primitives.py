"""Write docs/primitives.md from the rule table: `python docs/list_primitives.py`."""

from pathlib import Path

from pulsejax._rules import rules
from pulsejax._trace.flatten import INLINED

HEAD = """# Primitives

What happens to each JAX primitive when an operand has a time axis. Any primitive without an effect may work on
weights, on summaries, or inside the body of a scan over time. One that is not listed is refused with "no rule yet":
see [adding a rule](architecture.md#adding-a-rule). `python docs/list_primitives.py` writes this page.

| Primitives | Treatment |
|---|---|
"""


def page() -> str:
    groups = {"Inlined.": sorted(INLINED)}
    for name, rule in sorted((name, rule) for name, rule in rules().items() if isinstance(name, str)):
        groups.setdefault(rule.summary, []).append(name)
    rows = sorted(groups.items(), key=lambda group: (group[0].startswith("Refused"), group[1]))
    return HEAD + "".join(f"| {', '.join(f'`{name}`' for name in names)} | {summary} |\n" for summary, names in rows)


if __name__ == "__main__":
    Path(__file__).with_name("primitives.md").write_text(page())
