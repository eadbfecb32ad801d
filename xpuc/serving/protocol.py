"""What all routes share: reading a request strictly, and answering in JSON, errors included."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
from starlette.responses import Response

from xpuc.format.schema import check_limits
from xpuc.support.errors import XpucError

_Body = TypeVar("_Body", bound="Body")

_LONGEST_MESSAGE = 2000
_LABELS = ("user", "metadata", "safety_identifier")
"""A caller's own notes, which ask for nothing."""


class ApiError(XpucError):
    """A refusal with its HTTP status. Any other `XpucError` is a 400, unless the model failed."""

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message, hint)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def document(self) -> dict[str, Any]:
        """The message may quote the request, at any length and in any bytes."""
        message = "; ".join(filter(None, [self.message[:_LONGEST_MESSAGE], self.hint]))
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        error = {
            "message": message.encode(errors="replace").decode(),
            "type": "server_error" if self.status >= 500 else kind,
            "param": self.param and self.param[:_LONGEST_MESSAGE],
            "code": self.code,
        }
        return {"error": error}

    def response(self) -> Response:
        return json_response(self.document(), self.status, self.headers)


def json_response(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """An object in a request. A field that it does not list is refused."""


class Body(Strict):
    """A whole request. A field that is null counts as left out."""

    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Options that the server lacks, with the values that ask for what it does anyway."""

    model: str | None = None

    @classmethod
    def from_json(cls: type[_Body], content: bytes) -> _Body:
        try:
            check_limits(content, "it")
            fields = msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"))
        except (ValueError, msgspec.DecodeError) as error:
            raise ApiError(f"cannot read the request's body: {error}", "send JSON in UTF-8") from None
        if not isinstance(fields, dict):
            raise ApiError("the request's body is not a JSON object")
        return cls.from_fields(fields)

    @classmethod
    def from_fields(cls: type[_Body], fields: Mapping[str, Any], *, are_text: bool = False) -> _Body:
        """The fields of a form `are_text`, and stand for numbers and booleans too."""
        kept = {}
        for name, value in fields.items():
            if value is None or name in _LABELS or value in cls.neutral.get(name, ()):
                continue
            if name not in cls.__struct_fields__:
                values = " or ".join(msgspec.json.encode(each).decode() for each in cls.neutral.get(name, ()))
                raise ApiError(
                    f"the server does not implement {'that value of ' if values else ''}the option {name!r}",
                    f"give {values}, or leave it out" if values else "leave it out",
                    param=name,
                    code="unsupported_value" if values else "unsupported_parameter",
                )
            kept[name] = value
        try:
            return msgspec.convert(kept, cls, strict=not are_text)
        except msgspec.ValidationError as error:
            place = re.search(r"`\$\.([^`]*)`$|required field `(\w+)`$", str(error))
            raise ApiError(
                f"the request is not valid: {error}", param=place and (place[1] or place[2])
            ) from None
