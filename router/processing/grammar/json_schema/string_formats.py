"""The pattern for each `format` that is enforced."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,24}})?([Zz]|[+-]{_MINUTE})"

_N = r"\d{1,20}"
_DAYS = f"({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"

_HEX = "[0-9A-Fa-f]"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_LABEL = "[0-9A-Za-z]([0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAIL_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> str:
    """Eight groups, of which "::" stands for at least one, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{6}}({group}:{group}|{_IPV4})"]
    for before in range(8):
        after = 7 - before
        head = f"({group}:){{{before}}}:" if before else "::"
        tails = [f"({group}:){{0,{after - 1}}}{group}"] if after >= 1 else []
        tails += [f"({group}:){{0,{after - 2}}}{_IPV4}"] if after >= 2 else []
        forms.append(f"{head}({'|'.join(tails)})?")
    return f"({'|'.join(forms)})"


def _uri() -> str:
    def character(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    authority = rf"({character(':')}*@)?(\[{_ipv6()}\]|{character('')}*)(:\d{{0,5}})?"
    path, query = character(":@/"), character(":@/?")
    place = f"(//{authority}(/{path}*)?|/?({character(':@')}{path}*)?)"
    return rf"[A-Za-z][A-Za-z0-9+.-]*:{place}(\?{query}*)?(#{query}*)?"


_WHOLE = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_N}W)",
    "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
PATTERNS = {name: f"^{pattern}$" for name, pattern in _WHOLE.items()}
