"""The signature of a thinking block. It proves nothing: it carries a thought that the block does not show."""

import base64

_PREFIX = "kvbaton.1."  # with the format's version


def sign(hidden_thought: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def hidden_thought(signature: str) -> str:
    """Empty if another server wrote the signature. Raises ValueError if one of ours is damaged."""
    if not signature.startswith(_PREFIX):
        return ""
    return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
