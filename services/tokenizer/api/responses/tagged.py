"""The base of the API's objects that are told apart by their `type`."""

import msgspec


class Tagged(msgspec.Struct, tag_field="type", kw_only=True):
    """A member of a union. A subclass gives its `tag`."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)
