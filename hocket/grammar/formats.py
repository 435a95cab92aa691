"""The formats of strings, and the patterns that libraries write for them.

A format that is not named here forbids nothing, as the standard has it.
"""

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"

_HEX = "[0-9a-fA-F]"
_POINTER = "(/([^/~]|~[01])*)*"

_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_NO_COLON = f"([A-Za-z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_IN_PATH = f"({_NO_COLON}|:)"
_PATH = f"(/{_IN_PATH}*)*"
_ROOTED = f"//[A-Za-z0-9._~-]*(:[0-9]+)?{_PATH}|/({_IN_PATH}+{_PATH})?"
_QUERY = f"({_IN_PATH}|[/?])*"
_REFERENCE = (
    f"(({_SCHEME})?({_ROOTED})|({_SCHEME}{_IN_PATH}+|{_NO_COLON}+){_PATH})?"
    rf"(\?{_QUERY})?(#{_QUERY})?"
)
_VARIABLE = r"[A-Za-z0-9_]+\*?"
_TEMPLATE = (
    f"([A-Za-z0-9._~:/?#@!$&()*+,;=-]|%{_HEX}{{2}}|"
    rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
)

# The regular expressions that every dialect takes, with groups one deep.
_ESCAPE = r"\\[dDwWsSnrt.*+?^$(){}|/\\\[\]]"
_CLASS = rf"\[\^?(a-z|A-Z|0-9|a-f|A-F|1-9|[A-Za-z0-9 _.,:;@%+/]|{_ESCAPE})+-?\]"
_ATOM = rf"[A-Za-z0-9 _.,:;@%#&=<>/'!~-]|{_ESCAPE}|{_CLASS}"
_TIMES = r"(([*+?]|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]{0,2}\})\??)?"
_REGEX = rf"(({_ATOM}|\((\?:)?(({_ATOM}){_TIMES}|[|^$])*\)){_TIMES}|[|^$])*"


def _uuid(version: str, variant: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"


FORMATS = {
    # llguidance's own allow the year 0, 29 February of any year, and a 61st second in any minute.
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(0|[1-9][0-9]*)(#|{_POINTER})$",
    "uri-reference": f"^{_REFERENCE}$",
    "iri-reference": f"^{_REFERENCE}$",
    "uri-template": f"^{_TEMPLATE}$",
    "regex": f"^{_REGEX}$",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}
# Those that are held to a format of llguidance's own.
BUILT_IN = {name: name for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")} | {
    "idn-email": "email",
    "idn-hostname": "hostname",
    "iri": "uri",
}
LONGEST_HOSTNAME = 253

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,48}[a-zA-Z0-9])?"
_CLOCK = r"T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

# Patterns of zod 4 and Pydantic 2.12 that look ahead, each with one that matches no more.
WITHOUT_LOOKAHEAD = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$": (
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+"
        r"[A-Za-z]{2,}$"
    ),
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$": rf"^{_LABEL}(\.{_LABEL}){{0,3}}$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": f"^P([0-9]+W|{_CALENDAR}({_CLOCK})?|{_CLOCK})$",
    r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])"
    r"[\p{Extended_Pictographic}\p{Emoji_Component}]+$": (
        r"^[\p{Extended_Pictographic}\p{Regional_Indicator}]"
        r"[\p{Extended_Pictographic}\p{Emoji_Component}]*$"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$",
}
