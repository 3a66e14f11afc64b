"""The envelope of every stored format: JSON with a name, a version and a checksum."""

import re
from typing import ClassVar, Self

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError

from sdpa_graph.limits import MAX_STORED_BYTES

_HEAD = re.compile(
    rb'\{"format":"sdpa_graph\.([a-z_]{1,32})","version":([0-9]{1,9}),"checksum":"([0-9a-f]{32})","body":'
)


def first_error(error: ValidationError) -> str:
    detail = error.errors(include_url=False)[0]
    field, fault = ".".join(map(str, detail["loc"])), detail["msg"].removeprefix("Value error, ")
    return f"{field}: {fault}" if field else fault


def _checksum(version: int, body: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(body, seed=version)


class Record(BaseModel):
    model_config = ConfigDict(
        defer_build=True, ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
    )


class Stored(Record):
    """A later release may add a field that has a default. Any other change raises `VERSION`, and reads the old too."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def dump(self) -> bytes:
        body = self.model_dump_json().encode()
        checksum = _checksum(self.VERSION, body)
        head = f'{{"format":"sdpa_graph.{self.FORMAT}","version":{self.VERSION},"checksum":"{checksum}","body":'
        self._check_size(len(head) + len(body) + 1)
        return head.encode() + body + b"}"

    @classmethod
    def load(cls, data: bytes) -> Self:
        what = f"serialized {cls.FORMAT.replace('_', ' ')}"
        cls._check_size(len(data))
        head = _HEAD.match(data)
        if not head or head[1].decode() != cls.FORMAT:
            raise ValueError(f"this is not a {what} of sdpa_graph's, or its start is damaged")
        version, body = int(head[2]), data[head.end() : -1]
        if version > cls.VERSION:
            raise ValueError(f"the {what} has version {version}, and this release reads up to {cls.VERSION}; upgrade")
        if not data.endswith(b"}") or _checksum(version, body) != head[3].decode():
            raise ValueError(f"the {what} fails its checksum: it was cut short or altered")
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise ValueError(f"the {what} is malformed: {first_error(error)}") from None

    @classmethod
    def _check_size(cls, size: int) -> None:
        if size > MAX_STORED_BYTES:
            raise ValueError(
                f"a serialized {cls.FORMAT.replace('_', ' ')} of {size} bytes is past the limit of {MAX_STORED_BYTES}"
            )
