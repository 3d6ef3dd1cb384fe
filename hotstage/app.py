"""The import path for `serve deploy` and for a RayService: `hotstage.app:build`."""

from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hotstage.cluster import application
from hotstage.config.policy.names import suggest
from hotstage.errors import SetupError
from hotstage.launch.hosts import prepare_for_hosts
from hotstage.launch.options import Options

__all__ = ["build"]


def build(args: dict[str, Any]) -> Any:
    """The arguments are the flags of `hotstage serve`, with underscores."""
    known = [field.name for field in fields(Options)]
    for name in args.keys() - known:
        raise SetupError(f"args.{name} is unknown; {suggest(name, known, plural='arguments')}")
    try:
        options = TypeAdapter(Options).validate_python(args)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise SetupError(f"args.{error['loc'][0]}: {error['msg']}.") from None
    return application(prepare_for_hosts(options))
