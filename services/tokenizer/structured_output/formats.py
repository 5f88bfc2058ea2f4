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


def _uri(relative: bool = False) -> str:
    def one(more: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    host = rf"(?:\[(?:{_ipv6()}|v{_HEX}+\.[\w.~!$&'()*+,;=:-]+)\]|{one('')}*)"
    authority = rf"//(?:{one(':')}*@)?{host}(?::\d*)?(?:/{one(':@/')}*)?"
    path = f"/?(?:{one(':@')}{one(':@/')}*)?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|{path})"
    if relative:
        start = f"(?:{start}|{authority}|/(?:{one(':@')}{one(':@/')}*)?|(?:{one('@')}+(?:/{one(':@/')}*)?)?)"
    return rf"{start}(?:\?{one(':@/?')}*)?(?:#{one(':@/?')}*)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(last_digits: str, padding_count: str) -> str:
    digit = f"[A-Za-z0-9{last_digits}]"
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}(?:==){padding_count}|{digit}{{3}}={padding_count})?"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": _uuid(_HEX, _HEX),
    "uri": _uri(),
    "uri-reference": _uri(relative=True),
    "json-pointer": "(?:/(?:[^/~]|~[01])*)*",
    **dict.fromkeys(("base64", "byte"), _base64("+/", "")),
    "base64url": _base64("_-", "?"),
    # pydantic's own.
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in (1, 3, 4, 5, 6, 7, 8)},
    "ipvanyaddress": f"(?:{_IPV4}|{_ipv6()})",
}
_LONGEST = {"hostname": 253}
_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path", "textarea")
# zod names these formats even for a time that has no offset, and says what it means with a pattern.
_REDEFINED = ("time", "date-time", "duration")


def meaning(name: str, patterns: list[str]) -> dict[str, Any] | bool | None:
    """The schema that a format stands for, or None if it is unknown. `patterns` are those that stand beside it."""
    if name in _ANY_TEXT or (name in _REDEFINED and any(each[:1] + each[-1:] == "^$" for each in patterns)):
        return True
    if name not in _PATTERNS:
        return True if patterns else None  # a generator spells out a format of its own as a pattern
    return {"pattern": f"^{_PATTERNS[name]}$"} | ({"maxLength": _LONGEST[name]} if name in _LONGEST else {})
