"""Dataclasses to and from JSON. Unlike msgspec's JSON, the standard library's preserves NaN and lone surrogates."""

import json

import msgspec

_MAX_INTEGER_DIGITS = 40


def encode_json(value: object) -> bytes:
    """Serialize `value`, which may contain dataclasses, as compact ASCII JSON."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def decode_json[T](text: bytes, schema: type[T]) -> T:
    """Parse `text` as an instance of `schema`. Raise ValueError unless every field has its declared type."""
    try:
        return msgspec.convert(json.loads(text, parse_int=_parse_integer), schema, str_keys=True)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None


def _parse_integer(digits: str) -> int:
    if len(digits) > _MAX_INTEGER_DIGITS:
        raise ValueError(f"an integer has more than {_MAX_INTEGER_DIGITS} digits")
    return int(digits)
