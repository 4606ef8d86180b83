"""The start token in a language model's settings, which are protocol buffers. Only its fields are described here."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from tflite_schema.graph import FormatError

_Field = descriptor_pb2.FieldDescriptorProto
#: For each message, its fields' names, numbers and types. All are read as repeated, which suits single ones too.
_MESSAGES = {
    "LlmMetadata": [("start", 1, _Field.TYPE_BYTES)],
    "TokenUnion": [("ids", 1, _Field.TYPE_BYTES), ("text", 2, _Field.TYPE_BYTES)],
    "TokenIds": [("ids", 1, _Field.TYPE_INT32)],
    "LlmParameters": [("ids", 4, _Field.TYPE_INT32), ("text", 6, _Field.TYPE_BYTES)],
}


def _parsed(name: str, content: bytes) -> Any:
    fields = [_Field(name=n, number=i, type=kind, label=_Field.LABEL_REPEATED) for n, i, kind in _MESSAGES[name]]
    file = descriptor_pb2.FileDescriptorProto(name=name)
    file.message_type.add(name=name, field=fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    try:
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(name)).FromString(content)
    except message.DecodeError as error:
        raise FormatError("its language model's metadata is damaged") from error


def _token(text: list[bytes], ids: list[int]) -> str | tuple[int, ...] | None:
    return b"".join(text).decode(errors="replace") or tuple(each for each in ids if each >= 0) or None


def of_litertlm(metadata: bytes) -> str | tuple[int, ...] | None:
    token = _parsed("TokenUnion", b"".join(_parsed("LlmMetadata", metadata).start))
    return _token(token.text, _parsed("TokenIds", b"".join(token.ids)).ids)


def of_task(metadata: bytes) -> str | tuple[int, ...] | None:
    parameters = _parsed("LlmParameters", metadata)
    return _token(parameters.text, parameters.ids)
