"""The `serve.*` keys, and the key that guards the server."""

import os
from typing import Annotated

from pydantic import Field

from bd3lm.errors import UserError
from bd3lm.settings import Count, Name, Natural, Settings

LOCAL_HOSTS = "127.0.0.1", "localhost", "::1"


class ServeSettings(Settings):
    section = "serve"

    host: Name
    port: Annotated[int, Field(ge=0, le=65535)]
    model_name: Name | None
    max_body_bytes: Count
    max_prompt_tokens: Count
    max_new_tokens: Count
    max_choices: Count
    max_queue: Natural

    def api_key(self) -> str | None:
        """Return the key, which is never a setting, since a run's folder records those."""
        key = os.environ.get("BD3LM_API_KEY", "").strip() or None
        if key is None and self.host not in LOCAL_HOSTS:
            raise UserError(
                f"serve.host={self.host} would let others in. Set BD3LM_API_KEY to a secret first."
            )
        return key
