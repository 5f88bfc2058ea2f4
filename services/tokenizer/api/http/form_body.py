"""Reads a body of the type multipart/form-data."""

from email.message import Message
from email.parser import BytesHeaderParser

from ...protocol.request import invalid

MOST_FIELDS = 64
_HEADER_BYTES = 4096  # of a field


def parse(body: bytes, content_type: str) -> dict[str, bytes]:
    """Each field's value by its name. Of several with one name, the last counts."""
    header = Message()
    header["Content-Type"] = content_type
    if header.get_content_type() != "multipart/form-data" or not (boundary := header.get_boundary()):
        raise invalid("Content-Type", "must be multipart/form-data, with a boundary")
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(errors="replace"), MOST_FIELDS + 1)
    if not parts or not parts.pop().startswith(b"--"):
        raise invalid("the body", f"must end with its boundary, after at most {MOST_FIELDS} fields")
    fields = {}
    for part in parts:
        end = part.find(b"\r\n\r\n", 0, _HEADER_BYTES)
        headers = BytesHeaderParser().parsebytes(part[: max(end, 0)].lstrip())
        if not isinstance(name := headers.get_param("name", header="Content-Disposition"), str):
            raise invalid("the body", "has a field without a name")
        fields[name] = part[end + 4 :]
    return fields
