"""JSON schemas as users write them, to schemas that llguidance can enforce."""

from collections.abc import Iterator
from typing import Any

from qcandle.base import forking
from qcandle.base.errors import SettingError

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_LARGEST = 2**53 - 1  # llguidance holds bounds as doubles
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
_OPENERS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}
_PLAIN_FORMATS = ("path", "file-path", "directory-path", "binary", "password", "int32", "int64", "float", "double")


class TypedSchema(Schema):
    """The schema of a pydantic class, a dataclass, another type, or a function's arguments."""

    @forking.postpones
    def __init__(self, annotation: Any, name: str) -> None:
        import pydantic

        try:
            self.adapter: Any = pydantic.TypeAdapter(annotation)
            super().__init__(self.adapter.json_schema())
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            raise SettingError(name, f"has no JSON schema: {str(error).splitlines()[0][:200]}") from None


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` and all within it. Each is visited before its children are looked up, so it may be changed."""
    stack = [schema]
    while stack:
        if isinstance(node := stack.pop(), list):
            stack += node
        elif isinstance(node, dict):
            yield node
            stack += [node[key] for key in _NESTED if key in node]
            stack += [list(node[key].values()) for key in _MAPS if isinstance(node.get(key), dict)]


def resolved(root: Schema, reference: Any) -> Any:
    """What a local `$ref` points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def followed(root: Schema, schema: Any) -> Schema:
    """`schema`, or what it refers to."""
    for _ in range(32):
        if isinstance(schema, dict) and "$ref" in schema:
            schema = resolved(root, schema["$ref"])
    return schema if isinstance(schema, dict) else {}


def member(root: Schema, key: str) -> Any:
    """The schema of one property of an object."""
    schema = followed(root, root)
    properties = schema.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else schema.get("additionalProperties")


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []


def type_names(value: Any) -> set[str]:
    names = {str: "string", float: "number", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return {names[type(value)]} if type(value) in names else {"integer", "number"}


def alternatives(root: Schema, schema: Any) -> list[Schema]:
    """Schemas of one type each, which together allow at least what `schema` does."""
    found, seen, stack = list[Schema](), set[int](), [schema]
    while stack:
        node = followed(root, stack.pop())
        if node and id(node) in seen:
            continue
        seen.add(id(node))
        named: Any = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
        branches = [node[key] for key in _COMBINERS[1:] if isinstance(node.get(key), list) and node[key]]
        if values := constants(node):
            names = sorted(set().union(*map(type_names, values)))
            found += [{"type": name, "enum": [v for v in values if name in type_names(v)]} for name in names]
        elif branches and not any(name in named for name in TYPES):
            stack += branches[0]
        else:
            implied = ["object"] if "properties" in node else ["array"] if "items" in node else TYPES
            found += [node | {"type": name} for name in [name for name in TYPES if name in named] or implied]
    return found or [{"type": name} for name in TYPES]


def types(root: Schema, schema: Any) -> set[str]:
    return {each["type"] for each in alternatives(root, schema)}


def make_enforceable(schema: Schema) -> None:
    """Rewrites `schema` in place. It then allows no more than before, and no properties but those that it lists."""
    shared = _intersected(schema)
    for node in subschemas(schema):
        _clamp_bounds(node)
        _spell_format(node)
        _list_names(node, schema)
        _allow_null(node)
        required = node.get("required")
        if isinstance(properties := node.get("properties"), dict) and properties and id(node) not in shared:
            listed = not isinstance(required, list) or all(isinstance(n, str) and n in properties for n in required)
            if listed and not node.keys() & _OPENERS:
                node["additionalProperties"] = False


def drop_patterns(schema: Schema) -> bool:
    """Whether it had any. They are what llguidance most often cannot compile: it has no look-around."""
    dropped = False
    for node in subschemas(schema):
        dropped |= node.pop("pattern", None) is not None
        if node.pop("patternProperties", None) is not None:
            dropped, node["additionalProperties"] = True, True
    return dropped


def _intersected(root: Schema) -> set[int]:
    """The schemas that describe only a part of an object, and so cannot rule out the properties of another part."""
    found: set[int] = set()
    stack: list[Any] = [
        node
        for node in subschemas(root)
        if len(node.keys() & {"properties", *_COMBINERS}) > 1
        or (isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1)
    ]
    while stack:
        if isinstance(node := stack.pop(), list):
            stack += node
        elif isinstance(node, dict) and id(node) not in found:
            found.add(id(node))
            stack += [resolved(root, node.get("$ref")), *(node.get(key) for key in _COMBINERS[1:])]
    return found


def _clamp_bounds(node: Schema) -> None:
    """Such as those of int64."""
    for key in _BOUNDS:
        bound = node.get(key)
        if isinstance(bound, int | float) and (bound < -_LARGEST if "inimum" in key else bound > _LARGEST):
            node[key] = _LARGEST if bound > 0 else -_LARGEST


def _spell_format(node: Schema) -> None:
    """pydantic's and OpenAPI's own formats."""
    name = node.get("format")
    if name in _PLAIN_FORMATS:
        del node["format"]
    elif name in [f"uuid{version}" for version in range(1, 9)] and "pattern" not in node:
        version = node.pop("format")[-1]
        node["pattern"] = f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"


def _list_names(node: Schema, root: Schema) -> None:
    """pydantic's dictionaries with literals or an enum as keys."""
    if "propertyNames" not in node or "properties" in node:
        return
    names = followed(root, node["propertyNames"])
    if (listed := constants(names)) and all(isinstance(name, str) for name in listed):
        node["properties"] = dict.fromkeys(listed, node.get("additionalProperties", True))
        node["additionalProperties"] = False
    if "properties" in node or names == {"type": "string"}:
        del node["propertyNames"]


def _allow_null(node: Schema) -> None:
    """OpenAPI's spelling."""
    if node.get("nullable") is True and isinstance(node.get("type"), str) and node["type"] != "null":
        node["type"] = [node["type"], "null"]
