"""Which server may be sent which API key."""

import os
import urllib.parse

OWN_KEY, OPENAI_KEY = "KVCACHE_API_KEY", "OPENAI_API_KEY"


# A finding's script has this function's source, so it uses only the standard library.
def may_have_openai_key(url: str) -> bool:
    """OPENAI_API_KEY is only for OpenAI, and for the server in OPENAI_BASE_URL."""

    def origin(text: str) -> object:
        parts = urllib.parse.urlsplit(text.strip())
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)

    try:
        owners = map(origin, ["https://api.openai.com", os.environ.get("OPENAI_BASE_URL", "")])
        return origin(url) in owners
    except ValueError:
        return False
