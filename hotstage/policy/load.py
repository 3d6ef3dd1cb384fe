"""Reads a policy file. An error names the file, the line and the key."""

import difflib
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from hotstage.engine.interface import BackendName
from hotstage.errors import SetupError
from hotstage.policy.types import (
    BATCH,
    DEFAULT_MODEL,
    Batching,
    Model,
    Policy,
    Workers,
    built_in_classes,
)

SECONDS_PER_UNIT = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def _seconds(duration: object) -> float:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h)", str(duration).strip().lower())
    if parts is None:
        raise ValueError(f"{duration} is no duration; write a number and a unit, as in 50ms or 2s")
    return float(parts[1]) * SECONDS_PER_UNIT[parts[2]]


def _class_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):  # It goes into headers and metric labels.
        raise ValueError("a class's name is a lower-case word; it may have digits, - and _")
    return name


Duration = Annotated[float, BeforeValidator(_seconds)]
Count = Annotated[int, Field(gt=0), BeforeValidator(str)]  # By way of text, true is no number.
Text = Annotated[str, StringConstraints(min_length=1)]
ClassName = Annotated[str, AfterValidator(_class_name)]


class _UnknownKeyError(ValueError):
    def __init__(self, key: object, known: list[str]) -> None:
        nearest = difflib.get_close_matches(str(key).lower(), known, n=1)
        cure = f"did you mean {nearest[0]}?" if nearest else f"the keys here are {', '.join(known)}"
        super().__init__(f"unknown key; {cure}")
        self.key = key


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, section: object) -> dict[str, Any]:
        if not isinstance(section, dict | None):
            raise ValueError(
                f"expected keys with values, such as `{next(iter(cls.model_fields))}:`"
            )
        for key in section or {}:
            if key not in cls.model_fields:
                raise _UnknownKeyError(key, list(cls.model_fields))
        return {key: value for key, value in (section or {}).items() if value is not None}


class _ModelSection(_Section):
    id: Text = DEFAULT_MODEL
    revision: Text | None = None
    served_name: Text | None = None
    max_context: Annotated[Count, Field(ge=2)] | None = None
    chat_template: Text | None = None


class _BatchingSection(_Section):
    max_batch_size: Count | None = None
    max_batch_tokens: Count | None = None
    max_wait: Duration | None = Field(default=None, serialization_alias="max_wait_s")


class _ClassSection(_Section):
    batching: _BatchingSection = _BatchingSection()


class _WorkersSection(_Section):
    backend: BackendName | None = None
    kv_tokens: Annotated[Count, Field(ge=16)] | None = None


class _File(_Section):
    model: _ModelSection = _ModelSection()
    classes: dict[ClassName, _ClassSection] = {}
    workers: _WorkersSection = _WorkersSection()

    @field_validator("model", mode="before")
    @classmethod
    def _expand_id(cls, model: object) -> object:
        return {"id": model} if isinstance(model, str) else model


def load_policy(path: Path) -> Policy:
    document = _parse(path)
    try:
        file = _File.model_validate(document)
    except ValidationError as invalid:
        raise SetupError(_explain(invalid, document, path)) from None

    model = Model(**file.model.model_dump())
    if model.chat_template is not None:
        model = replace(model, chat_template=_template_source(model.chat_template, path))

    classes = built_in_classes()
    for name, section in file.classes.items():
        limits = section.batching.model_dump(by_alias=True, exclude_none=True)
        classes[name] = replace(classes.get(name, Batching()), **limits)
    classes[BATCH] = classes.pop(BATCH)  # The least urgent, whatever the file's order.
    return Policy(model=model, classes=classes, workers=Workers(**file.workers.model_dump()))


def _parse(path: Path) -> Any:
    try:
        return YAML().load(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except MarkedYAMLError as error:
        where = f"{path}, line {error.problem_mark.line + 1}"
        cure = "Check the colons and quotes, and use plain spaces, not tabs."
        raise SetupError(f"{where}: not valid YAML: {error.problem}. {cure}") from None
    except YAMLError:
        raise SetupError(f"{path} is not plain text in UTF-8. Save it as UTF-8.") from None


def _explain(invalid: ValidationError, document: Any, path: Path) -> str:
    error = invalid.errors()[0]
    keys: list[object] = [key for key in error["loc"] if key != "[key]"]
    cause = error.get("ctx", {}).get("error", error["msg"])
    if isinstance(cause, _UnknownKeyError):
        keys.append(cause.key)

    line = 0
    for key in keys:
        if isinstance(document, CommentedMap) and key in (document.lc.data or {}):
            line = document.lc.key(key)[0]
            document = document[key]
    where = ".".join(map(str, keys)) or "the file"
    return f"{path}, line {line + 1}: {where}: {cause}"


def _template_source(template: str, policy_path: Path) -> str:
    if "{{" in template or "{%" in template:
        return template
    path = policy_path.parent / Path(template).expanduser()
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"{policy_path}: model.chat_template: cannot read {path} ({error}). "
            "Give a UTF-8 file, or the Jinja template itself."
        ) from None
