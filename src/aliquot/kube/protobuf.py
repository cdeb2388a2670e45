"""Protobuf message classes, made from a table. A field that the table leaves out survives a round trip unchanged."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# By message and field: the field's number and its type. A type in brackets is repeated.
Schema = Mapping[str, Mapping[str, tuple[int, str]]]


def message_classes(schema: Schema) -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {"bool": kinds.TYPE_BOOL, "string": kinds.TYPE_STRING, "bytes": kinds.TYPE_BYTES}
    file = descriptor_pb2.FileDescriptorProto(name="aliquot.proto", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field, (number, written) in fields.items():
            kind = written.strip("[]")
            message.field.add(
                name=field,
                number=number,
                label=kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED,
                type=scalars.get(kind, kinds.TYPE_MESSAGE),
                type_name=None if kind in scalars else f".{kind}",
            )
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))
