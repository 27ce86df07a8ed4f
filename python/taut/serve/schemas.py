"""Checks a JSON schema's size, and narrows it to what llguidance enforces exactly."""

import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, TypeGuard

from taut.output.arguments import ANNOTATION_KEYWORDS
from taut.serve.errors import ApiError

Schema = dict[str, Any]
SIZE_LIMITS = {
    "objects": 5000,
    "values": 50_000,
    "characters": 500_000,
    "required names": 5000,  # Their compile time is quadratic.
    # llguidance follows references by recursion, with up to 30 kB of stack for each level.
    "levels above their $refs": 4000,
}
STACK_BYTES = 256 << 20
# llguidance holds every number as a double.
MAX_BOUND = 2**63 - 1024
MAX_EXACT_INTEGER = 2**53
MAX_EXACT_DIGITS, MAX_EXACT_EXPONENT = 15, 22
INTEGER_RANGE = {"minimum": -MAX_BOUND, "maximum": MAX_BOUND}
INTEGER_NAME = "taut-integer"
COMBINERS = {"allOf", "anyOf", "oneOf"}
WITH_SCHEMAS = {*COMBINERS, "items", "prefixItems", "additionalProperties"}
WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def create_schema_error(cause: str) -> ApiError:
    return ApiError(f"the schema cannot be enforced: {cause}", code="invalid_json_schema")


def get_arguments_schema(parameters: Schema | None) -> Schema:
    """A function fails on an argument that it does not list, so none is allowed unless the schema says so."""
    schema = {"type": "object"} | (parameters or {})
    lists_all = not parameters or ("properties" in schema and schema.keys().isdisjoint({*COMBINERS, "$ref"}))
    return {"additionalProperties": False} | schema if lists_all else schema


def bound_numbers(schema: Schema) -> Schema:
    """Keeps integers within 64 bits, since a model that is denied the comma in 1,000 would add digits indefinitely."""
    narrowed: Schema = _map_schemas(schema, _narrow_numbers)
    bounded: Schema = _map_schemas(narrowed, _share_integer_range, enters_resources=False)
    if isinstance(definitions := bounded.get("$defs", {}), dict):
        bounded["$defs"] = definitions | {INTEGER_NAME: {"type": "integer", **INTEGER_RANGE}}
    return bounded


def remove_inexact_keywords(schema: Schema) -> Schema:
    """Without the keywords whose values llguidance can reject, such as a pattern with a lookahead."""

    def remove_keywords(node: Schema) -> Schema:
        removed = {"pattern", "patternProperties", "multipleOf"}
        removed |= {key for key in ("const", "enum") if _find_inexact_number(node.get(key)) is not None}
        return {key: value for key, value in node.items() if key not in removed}

    relaxed: Schema = _map_schemas(schema, remove_keywords)
    return relaxed


def check_size(schemas: Iterable[Any]) -> None:
    sizes = dict.fromkeys(SIZE_LIMITS, 0)
    pending = [(schema, 1) for schema in schemas]
    while pending:
        value, depth = pending.pop()
        sizes["objects"] += isinstance(value, dict | bool)
        if isinstance(value, dict):
            sizes["levels above their $refs"] += depth if "$ref" in value else 0
            sizes["required names"] += len(names) if isinstance(names := value.get("required"), list) else 0
            sizes["characters"] += sum(map(len, value))
            value = list(value.values())
        if isinstance(value, str):
            sizes["characters"] += len(value)
        elif isinstance(value, list):
            sizes["values"] += len(value)
            pending += [(item, depth + 1) for item in value[: SIZE_LIMITS["values"]]]
        for name, size in sizes.items():
            if size > SIZE_LIMITS[name]:
                raise ApiError(f"the schemas have at least {size} {name}, and the limit is {SIZE_LIMITS[name]}")


def _map_schemas(
    schema: Any, change: Callable[[Schema], Schema], *, enters_resources: bool = True, is_root: bool = True
) -> Any:
    """Applies `change` to each subschema. A resource is one with an $id, from which its references start."""

    def map_child(child: Any) -> Any:
        return _map_schemas(child, change, enters_resources=enters_resources, is_root=False)

    if isinstance(schema, list):
        return list(map(map_child, schema))
    if not isinstance(schema, dict) or ("$id" in schema and not (is_root or enters_resources)):
        return schema
    mapped = dict(schema)
    for key, value in schema.items():
        if key in WITH_SCHEMAS:
            mapped[key] = map_child(value)
        elif key in WITH_NAMED_SCHEMAS and isinstance(value, dict):
            mapped[key] = {name: map_child(child) for name, child in value.items()}
    return change(mapped)


def _narrow_numbers(schema: Schema) -> Schema:
    if (number := _find_inexact_number([schema.get("const"), schema.get("enum")])) is not None:
        raise create_schema_error(f"the constant {number} has too many digits for a double; make it a string")
    for key, exclusive_key, sign in (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1)):
        if _is_large(bound := schema.get(exclusive_key)):
            del schema[exclusive_key]
            bound = int(bound) - sign
            other = schema.get(key)
            schema[key] = other if isinstance(other, int | float) and sign * other < sign * bound else bound
        if _is_large(bound := schema.get(key)):
            schema[key] = sign * _round_down_to_double(min(sign * int(bound), MAX_BOUND))
    types = schema.get("type")
    is_integer = types == "integer" or (isinstance(types, list) and "integer" in types and "number" not in types)
    return INTEGER_RANGE | schema if is_integer and schema.keys().isdisjoint({"enum", "const"}) else schema


def _share_integer_range(schema: Schema) -> Schema:
    """Each range takes half a millisecond to compile."""
    constraints = {key: value for key, value in schema.items() if key not in {*ANNOTATION_KEYWORDS, "format"}}
    return {"$ref": f"#/$defs/{INTEGER_NAME}"} if constraints == {"type": "integer", **INTEGER_RANGE} else schema


def _is_large(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and MAX_EXACT_INTEGER <= abs(value) < math.inf


def _round_down_to_double(value: int) -> int:
    shift = max(value.bit_length() - 53, 0)
    return value >> shift << shift


def _find_inexact_number(value: Any) -> float | None:
    if isinstance(value, dict | list):
        numbers = map(_find_inexact_number, value.values() if isinstance(value, dict) else value)
        return next((number for number in numbers if number is not None), None)
    if isinstance(value, float):
        _, digits, exponent = Decimal(repr(value)).normalize().as_tuple()
        if not isinstance(exponent, int) or len(digits) > MAX_EXACT_DIGITS or abs(exponent) > MAX_EXACT_EXPONENT:
            return value
    return value if isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER else None
