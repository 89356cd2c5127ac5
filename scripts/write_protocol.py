"""Prints leased/protocol.py: the messages of proto/ as classes that need no protobuf."""

import leased_pb2
from google.protobuf.descriptor import Descriptor, FieldDescriptor

HEAD = '''"""Every message, typed, for both ends. `make proto` generates this from proto/, which explains them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from leased.structs import Message
'''
SCALARS = {
    FieldDescriptor.CPPTYPE_STRING: ("str", '""'),
    FieldDescriptor.CPPTYPE_BOOL: ("bool", "False"),
    FieldDescriptor.CPPTYPE_DOUBLE: ("float", "0.0"),
}


def name_of(message: Descriptor) -> str:
    return message.full_name.removeprefix("leased.v1.").replace(".", "")


def declaration(field: FieldDescriptor) -> tuple[str, str]:
    inner = field.message_type
    if inner and inner.GetOptions().map_entry:
        return f"Mapping[str, {declaration(inner.fields_by_name['value'])[0]}]", "{}"
    kind, zero = (name_of(inner), "") if inner else SCALARS.get(field.cpp_type, ("int", "0"))
    if field.label == field.LABEL_REPEATED:
        return f"Sequence[{kind}]", "()"
    return (f"{kind} | None", "None") if field.has_presence else (kind, zero)


def print_class(message: Descriptor) -> None:
    for nested in message.nested_types:
        if not nested.GetOptions().map_entry:
            print_class(nested)
    fields = ["    {}: {} = {}".format(field.name, *declaration(field)) for field in message.fields]
    print(f"\nclass {name_of(message)}(Message):", *fields or ["    pass"], sep="\n", end="\n\n")


print(HEAD)
messages = dict(leased_pb2.DESCRIPTOR.message_types_by_name)
envelopes = {"CALLS": messages.pop("Call"), "REPLIES": messages.pop("Reply")}
for message in messages.values():
    print_class(message)
for table, envelope in envelopes.items():
    kinds = {field.name: name_of(field.message_type) for field in envelope.fields}
    print(f"\n{envelope.name} = {' | '.join(kinds.values())}")
    pairs = ", ".join(f'"{field}": {kind}' for field, kind in kinds.items())
    print(f"{table}: dict[str, type[{envelope.name}]] = {{{pairs}}}")
print("FIELD_OF = {kind: field for table in (CALLS, REPLIES) for field, kind in table.items()}")
