"""Finds secrets in text, by name, by command-line option and by format.

It runs in linear time: each repetition is bounded or possessive, and each search resumes after its last match.
"""

import re
from collections.abc import Iterator

type Span = tuple[int, int]

_MAX_NAME_LENGTH = 200
_WORD_BOUNDARY = re.compile(r"[^A-Za-z]+|(?<=[a-z])(?=[A-Z])")
_SECRET_NAME = re.compile(  # matches the words of a name, in lower case and joined with "_"
    r"pass_?(?:w(?:or)?d|phrase|code)|secret|token(?!i[sz])|credential|authorization|cookie|mnemonic"
    r"|(?:api|app|access|account|admin|auth|client|consumer|deploy|enc|encryption|hmac|licen[cs]e|master|priv|private"
    r"|role|service|session|shared|sign|signing|ssh|subscription|write)_?key(?![a-rt-z])"
    r"|(?:card|cc|social_security)_?num|connection_?string|seed_phrase"
    r"|(?:^|_)(?:pw|(?:master|rediscli|basic)?auth|creds?|pat"
    r"|psk|jwt|bearer|t?otp|pin|cv[vc]|ssn|sig|signature|salt|sessionid|phpsessid|jsessionid)_?$"
    r"|(?:(?<!by)(?<!com)(?<!sur)(?<!ask)(?<!proxy_)pass|pwd)_?$"
)
_METADATA_NAME = re.compile(  # names metadata of a secret, such as its path, which is not secret
    r"_(?:file|path|dir|name|type|count|limit|length|ttl|expiry|stdin|helper|endpoint|arn|ref|enabled|required)$"
    r"|(?:^|_)(?:max|min|num|input|output|total|budget)_tokens$|^_?(?:no|ask|with)_(?:password|pass|token|auth)$"
)
_KEY_VARIABLE = re.compile(r"[A-Z0-9_]+(?<!PUBLIC)(?<!PRIMARY)(?<!SORT)(?<!CACHE)(?<!PARTITION)_KEY(?:_?\d+)?")

_QUOTED = r"""'[^']*+'?|"(?:[^"\\]|\\.)*+"?"""
# A quote, `&` or `;` inside a word belongs to it, unless it starts the next `name=`.
_UNQUOTED = r"""(?:[^\s'"\\&;]|\\[^"\n]|['"](?=\w)|[&;](?![\s&;'"]|$|[\w.-]{1,40}(?: \w{1,20})?=))"""
_VALUE = re.compile(
    rf"""\\"(?:(?!\\").)*+(?:\\")?|[|>][-+]?\n[ \t]*+[^\n]++"""
    rf"""|(?:\$?(?:{_QUOTED}))++(?:\w{_UNQUOTED}*+)?|{_UNQUOTED}++""",
    re.DOTALL,
)
# The shell expands these, so they hold no secret, and a command substitution must stay visible in the log.
_SHELL_EXPANSION = re.compile(r"""(?:\\?")?(?:\$\(|\$\{\{|\$\{?[A-Z_][A-Z0-9_]{0,99}\}?(?![^\s"';&\\]))""")
_ELEMENT_TEXT = re.compile(r"[^<]++")
_REST_OF_LINE = re.compile(r"[^\r\n]++")
_REST_OF_STRING = {quote: re.compile(rf"(?:[^\n\\{quote}]|\\[^\n{quote}])++") for quote in "'\""}

_NAME = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]++)(?=(?P<separator>"
    r"""(?:\\?["']\]?)?(?:: ?str(?:ing)?(?= =))?[ \t]{0,40}(?:=>|[:?+]=|=(?!=)|:(?!:|//))[ \t]{0,40}"""
    r"""|["'], ?(?=["'])|>(?=[^<\n]{1,500}</)|(?: is:?)?(?:[ \t]|\\\n){1,40}))"""
)
_AUTH_SCHEME = re.compile(r"(?:bearer|basic|token|digest|bot|api-?key|negotiate|ntlm) +", re.IGNORECASE)
_HEADER_NAME = re.compile(r"authorization|cookie", re.IGNORECASE)
_AFTER_SETTER = re.compile(r"\b(?:set(?:env|x)?(?: -\w+)?|ENV|export|config(?: --\w+)?|login \S+) (?://\S+:)?\Z")
_AFTER_DATA_OPTION = re.compile(r"""(?:-e|--env|--build-arg|--set|--from-literal|-var|export|echo)[ =]["']\Z""")
_AT_LINE_START = re.compile(r"(?:\A|\n)[ \t]*(?:- )?\Z")
# The end of a string that holds the name, as in grep '^API_KEY=' .env, or the start of a regular expression's group.
_NOT_AN_OPENING_QUOTE = re.compile(r"""["'](?:,?\s|\(\[|\Z)""")
_OPTION = re.compile(r"--?\w")
_NON_PROSE_VALUE = re.compile(r"""["'][^\s"']|[^\s/]{0,40}\d(?![<>])[^\s/]{0,200}(?!\S)""")

# Programs, and the options (with their separators) that take a secret in those programs only.
_PROGRAM_OPTIONS = [
    (re.compile(rf"(?<![\w.-])(?:{programs})(?:\.exe)?(?=\s)"), re.compile(rf"""(?<=\s)(?:{options})(?=\S)"""))
    for programs, options in {
        r"mysql\w{0,12}|mariadb[\w-]{0,12}|mydumper|7z[ar]?|rar|unrar": r"""["']?-h?p(?!\d+:\d)""",
        r"mongo\w{0,8}|(?:docker|podman|buildah|skopeo|nerdctl|oras|helm registry|az|oc|cf) login|mosquitto_passwd"
        r"|cqlsh|cypher-shell|influx|twine|useradd|usermod|ncftp\w{0,4}|xfreerdp|rdesktop": r"-p[ =]*",
        r"sqlcmd|bcp|osql|isql|tsql|zip|unzip|mosquitto_[ps]ub|ipmitool|ssh-keygen": r"-P *",
        r"ssh-keygen": r"-N *",
        r"(?:redis|valkey|keydb)-(?:cli|benchmark)": r"-a +|(?:AUTH|auth) +",
        r"ldap[a-z]{3,8}": r"-w *",
        r"security [a-z-]{1,40}": r"-[wpP] +",
        r"curl|http|https|xh|lftp": r"""(?:-[a-zA-Z]{0,6}[uUa] *|--(?:proxy-)?user[ =])["']?[^\s:]{0,200}[:,](?!//)""",
        r"curl": r"-b +",
        r"smbclient|rpcclient": r"-U *[^\s%]{1,200}%",
        r"openssl": r"-(?:k|K|hmac|passin|passout) +|passwd +(?:-\w+ +)?(?!-)",
        r"plink|pscp|putty": r"-pw +",
        r"snmp[a-z]{3,10}": r"-[cAX] +",
        r"(?:gh|glab) (?:secret|variable) set": r"(?:-b|--body|-v|--value)[ =]+",
        r"secret set|put-parameter": r"--value[ =]+",
        r"htpasswd": r"-[a-zA-Z]{0,5}b[a-zA-Z]{0,5} +(?:-\w+ +){0,3}(?:\S{0,200}[./]\S{0,200} +)?\S{1,200} +",
        r"rabbitmqctl": r"(?:add_user|change_password) +\S{1,200} +",
        r"mysqladmin": r"password +",
    }.items()
]
_REST_OF_COMMAND = re.compile(rf"""(?:[^\n;|&'"\\]|\\.|{_QUOTED})*+""", re.DOTALL)

# Text that a secret value follows, in any program.
_SECRET_PREFIX = re.compile(
    r"\bsshpass +-p *|\bvault (?:login|operator unseal) +(?!-)|\bConvertTo-SecureString +(?:-String +)?(?!-)"
    r"""|\s(?:-u|--user)[ =]["']?[\w.@-]{1,200}:(?!//|\d{1,5}\s|\$\()"""
    r"|(?:--password-stdin|--with-token|\bsudo -S|\bchpasswd)\b[^\n<]{0,200}<<< *"
    r"|(?i:\bidentified (?:with \w{1,40} )?by +|\bbearer +(?![a-z]{1,14}\b(?![\w.-])))"
    r"|\b(?:echo(?: -n)?|printf(?: \S{0,2}%s\S{0,4})?) +(?=[^\n|]{1,500}\|[^\n|;]{0,200}?"
    r"(?:--password-stdin|--with-token|sudo -\w{0,2}S|passwd\b|--passphrase-fd|secrets? (?:set|put|create)))"
)
_SECRET_FORMAT = re.compile(  # the secret is the only group that matched, or else the whole match
    r"://[^\s/:@]{0,200}+(?:@[^\s/:@]{1,200}+)?:(?!\d{1,5}[/?]|\$\{?[A-Z_]{1,99}\}?@)"
    r"([^\s@]{1,500}+(?:@[^\s@/'\"]{1,200}){0,3})(?=@)"
    r"|://([\w-]{20,200})(?=@)"
    r"|(?<![\w.-])[\w.-]{1,60}:([^\s@]{1,200})(?=@(?:tcp|unix)\()"
    r"|(?:\b(?:sqlplus|expdp|impdp)(?: -\w)? |:thin:)\w{1,60}/([^\s@]{1,200})"
    r"|(?:hooks\.slack\.com/\w{1,20}|discord(?:app)?\.com/api/webhooks|webhook\.office\.com)/([\w/@-]++)"
    r"|[?&](?:key|code)=([\w%.~+/=-]{16,}+)"
    r"""|(?:name|key)["']?: ?["']?\w{0,60}(?:PASS|SECRET|TOKEN|_KEY)\w{0,60}["']?,?"""
    r"""\s{1,60}["']?value["']?: ?([^\n}]++)"""
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:[^-]|-(?!----))*+(?:-----END [A-Z ]{1,40}-----)?"
    r"|(?<![\w-])(?:"
    r"(?:sk-|[sr]k_(?:test|live)_|gh[pousr]_|github_pat_|gl(?:pat|rt|dt|ptt|cbt)-|xox[a-z][-.]|xapp-|whsec_|GOCSPX-"
    r"|shp(?:at|ss|ca|pa)_|do[por]_v1_|sq0(?:atp|csp)-|lin_api_|sntry[su]_|sb_secret_|pscale_\w{2,5}_|tskey-|dckr_pat_"
    r"|AGE-SECRET-KEY-|PMAK-|NRAK-|lsv2_|pcsk_|tvly-|xkeysib-|glsa_|pypi-AgE|ATATT|AIza)[\w+=-]{4,}+"
    r"|(?:sk_|npm_|hf_|gsk_|r8_|xai-|pplx-|ntn_|secret_|sbp_|nfp_|key-|dapi|pul-|rubygems_)[A-Za-z0-9]{30,}+"
    r"|(?:SG|ya29|hv[sbr]|dp\.(?:st|pt|ct))\.[\w.-]{20,}+|1//0[\w-]{30,}+|(?:AKIA|ASIA)[A-Z0-9]{12,}+|SK[0-9a-f]{32}"
    r"|eyJ[\w-]{8,}+\.[\w.-]{8,}+|(?:bot)?\d{8,10}:AA[\w-]{30,}+|[0-9a-f]{32}-us\d\d?"
    r")"
)


def is_secret_name(name: str) -> bool:
    """Return whether a field, variable, header or option with this name holds a secret."""
    name = name[-_MAX_NAME_LENGTH:]
    words = _WORD_BOUNDARY.sub("_", name).lower()
    if name in ("PWD", "OLDPWD") or _METADATA_NAME.search(words):
        return False
    return bool(_SECRET_NAME.search(words) or _KEY_VARIABLE.fullmatch(name))


def find_secrets(text: str) -> Iterator[Span]:
    """Yield the start and end offsets of the secrets in `text`. They are unordered and may overlap."""
    for match in _SECRET_FORMAT.finditer(text):
        yield match.span(match.lastindex or 0)
    yield from _find_named_values(text)
    yield from _find_values_after(_SECRET_PREFIX, text, 0, len(text))
    for program, option in _PROGRAM_OPTIONS:
        end = 0
        while command := program.search(text, end):
            end = _get_match_end(_REST_OF_COMMAND, text, command.end())
            yield from _find_values_after(option, text, command.end(), end)


def _find_values_after(prefix: re.Pattern[str], text: str, start: int, end: int) -> Iterator[Span]:
    while match := prefix.search(text, start, end):
        start = match.end()
        if _SHELL_EXPANSION.match(text, start):
            continue
        quote = next((quote for quote in "'\"" if match[0].count(quote) % 2), None)  # as in -u 'name:two words'
        if value := (_REST_OF_STRING[quote] if quote else _VALUE).match(text, start):
            yield value.span()
            start = value.end()


def _find_named_values(text: str) -> Iterator[Span]:
    offset = 0
    while match := _NAME.search(text, offset):
        offset = match.end()
        if match["name"] == "sshpass" or not is_secret_name(match["name"]):  # a program, unlike SSHPASS
            continue
        start = _get_match_end(_AUTH_SCHEME, text, match.end("separator"))
        pattern = None if _SHELL_EXPANSION.match(text, start) else _select_value_pattern(match, start)
        if pattern and (value := pattern.match(text, start)):
            yield value.span()
            offset = value.end()


def _select_value_pattern(match: re.Match[str], start: int) -> re.Pattern[str] | None:
    """Return the pattern for the value at `start`, or None if the name in `match` is prose and has no value."""
    text = match.string
    name = match["name"]
    separator = match["separator"]
    prefix = text[max(match.start() - 80, 0) : match.start()]
    if separator == ">":
        return _ELEMENT_TEXT
    if separator.strip(" \t\\\n") in ("", "is"):
        if _OPTION.match(name):
            return None if text.startswith(("--", "|", "<", ">"), start) else _VALUE
        is_password_name = "pass" in name.lower() and len(name) > 4
        is_labelled = is_password_name and ("is" in separator or _AT_LINE_START.search(prefix))
        is_value = is_labelled or _AFTER_SETTER.search(prefix) or _NON_PROSE_VALUE.match(text, start)
        return _VALUE if is_value and not prefix.endswith("/") else None
    if "," in separator:  # as in setenv("NAME", "value") or ["--option", "value"]
        return _VALUE if _OPTION.match(name) or prefix[-2:-1] == "(" else None
    if text.startswith(("'", '"', '\\"'), start):
        return None if _NOT_AN_OPENING_QUOTE.match(text, start) else _VALUE
    if prefix.endswith(("'", '"')) and prefix[-1] not in separator:
        if ":" in separator or _AFTER_DATA_OPTION.search(prefix):
            return _REST_OF_STRING[prefix[-1]]
    elif (":" in separator and _HEADER_NAME.search(name)) or (separator[-1] == " " and _AT_LINE_START.search(prefix)):
        return _VALUE if text.startswith(("|", ">"), start) else _REST_OF_LINE
    return _VALUE


def _get_match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
