"""JSON Schema's formats, as patterns. llguidance's own admit 29 February in any year, and second 60 at any time."""

from typing import Any

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_MINUTE})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DAYS = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more and an IPv4 address for the last two."""
    forms = [f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        spaces = {_GROUP: 6 - before, _IPV4: 5 - before}  # for groups between `::` and each ending
        ends = [
            f"(?:{_GROUP}:){{0,{space}}}" * (space > 0) + end for end, space in spaces.items() if space >= 0
        ]
        forms.append(":".join([_GROUP] * before) + f"::(?:{'|'.join([*ends, ''])})")
    return f"(?:{'|'.join(forms)})"


def _uri() -> str:
    def one(more: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    host = rf"(?:\[(?:{_ipv6()}|v{_HEX}+\.[\w.~!$&'()*+,;=:-]+)\]|{one('')}*)"
    authority = rf"//(?:{one(':')}*@)?{host}(?::\d*)?(?:/{one(':@/')}*)?"
    path = f"/?(?:{one(':@')}{one(':@/')}*)?"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|{path})(?:\?{one(':@/?')}*)?(?:#{one(':@/?')}*)?"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": "-".join(f"{_HEX}{{{length}}}" for length in (8, 4, 4, 4, 12)),
    "uri": _uri(),
}
_LONGEST = {"hostname": 253}
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def with_exact_formats(schema: Any) -> Any:
    """The schema, with a pattern in the place of each format."""
    if isinstance(schema, list):
        return [with_exact_formats(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            result[keyword] = {name: with_exact_formats(each) for name, each in value.items()}
        else:
            result[keyword] = value if keyword in _DATA else with_exact_formats(value)
    if isinstance(name := result.get("format"), str) and name in _PATTERNS:
        del result["format"]
        exact = {"pattern": f"^{_PATTERNS[name]}$"} | (
            {"maxLength": _LONGEST[name]} if name in _LONGEST else {}
        )
        others = result.get("allOf")
        result["allOf"] = [*others, exact] if isinstance(others, list) else [exact]
    return result
