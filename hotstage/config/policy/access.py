"""Who may call: the key from the environment, and the rule for listening beyond loopback."""

import ipaddress
from dataclasses import dataclass, replace

from hotstage.config.policy.names import ANONYMOUS
from hotstage.config.policy.types import Policy, Tenant
from hotstage.errors import SetupError

KEY_VARIABLE = "HOTSTAGE_API_KEY"
ADMIN_KEY_VARIABLE = "HOTSTAGE_ADMIN_KEY"
DEFAULT_TENANT = "default"


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """Who may call, as far as flags and variables say. It applies to each edit of the policy."""

    key_digest: str | None = None
    admin_key_digest: str | None = None
    allows_anonymous: bool = False
    is_exposed: bool = False

    def applied_to(self, policy: Policy) -> Policy:
        """The policy with the environment's key. One that would let strangers in is refused."""
        policy = self._with_key(policy)
        if self.is_exposed and policy.admits_anonymous and not self.allows_anonymous:
            cure = f"Set {KEY_VARIABLE}, or give a tenant api_keys in the policy file"
            if policy.has_keys:
                cure = f"Remove the tenant {ANONYMOUS} from the policy file"
            raise SetupError(
                "Anyone who can reach --host could call without an API key. "
                f"{cure}; or start with --allow-anonymous."
            )
        return policy

    def trusts_loopback(self, policy: Policy) -> bool:
        """Whether listening on loopback is all that keeps strangers out."""
        return policy.admits_anonymous and not (self.is_exposed or self.allows_anonymous)

    def lets_operate(self, key_digest: str | None, policy: Policy) -> bool:
        """Whether a caller may drain. With no admin key, that needs loopback and no API keys."""
        if self.admin_key_digest:
            return key_digest == self.admin_key_digest
        return not (self.is_exposed or policy.has_keys)

    def _with_key(self, policy: Policy) -> Policy:
        tenants = policy.tenants.values()
        if not self.key_digest or any(self.key_digest in t.key_digests for t in tenants):
            return policy
        tenant = policy.tenants.get(DEFAULT_TENANT, Tenant())
        tenant = replace(tenant, key_digests=(*tenant.key_digests, self.key_digest))
        return replace(policy, tenants=policy.tenants | {DEFAULT_TENANT: tenant})


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
