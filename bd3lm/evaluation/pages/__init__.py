"""Self-contained HTML pages. Jinja escapes every value, so users' text stays text."""

from typing import Any

import jinja2

from bd3lm.terminal import printable


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bd3lm.evaluation", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return printable(environment.get_template(template).render(values))
