"""A whole policy file: the keys that need a restart, and those that are live."""

from dataclasses import dataclass, field

from hotstage.config.policy.keys import keys_of
from hotstage.config.policy.startup import Startup
from hotstage.config.policy.types import Policy

_KEYS = keys_of(Startup, Policy)
# The keys at the top of the file. Errors and editors list the four most used first.
TOP_KEYS = {name: _KEYS[name] for name in ("model", "classes", "routes", "tenants")} | _KEYS


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """What a policy file says, checked and with every default filled in."""

    startup: Startup = field(default_factory=Startup)
    policy: Policy = field(default_factory=Policy)
