"""Redacts credentials in free text, by the forms in which programs commonly print them.

The cost is linear in the text's length: a repetition that could start at many places is bounded.
"""

import functools
import re

BLANK = "***"

_SHORT_NAME = r"(?: pass | pwd | auth | sig | psk | ticket )"
"""Ordinary names, such as a VM's, also end like this, so these match in fewer contexts."""
_NAME = rf"""(?:
    pass (?: word | wd | phrase ) | secret | token | credentials? | authorization | cookie
    | signature | session [-_]? id | secret [-_]? id
    | (?: api | access | secret | private | account | auth | client | encryption | license
        | master | shared | signing | subscription ) [-_]? key (?: [-_] data )?
    | (?<= _ ) {_SHORT_NAME} | (?-i: (?<= [a-z] ) Pass )
)"""
"""How the name of a credential ends, as in `OS_PASSWORD` or `accessToken`."""

_QUOTE = r"""\\{0,7} ["']"""
_VALUE = r"""(?P<secret>
    (?P<escaped> \\{1,7} ["'] ) .*? (?: (?<! \\ ) (?P=escaped) | $ )    # JSON inside a string
    | b? " (?: [^"\\\n] | \\. )*+ "?
    | b? ' (?: [^'\\\n] | \\. )*+ '?
    | \{ [^}\n]{0,200} \} | \( [^)\n]{0,200} \) | \[ [^]\n]{0,200} \]
    # A separator ends a bare value only if a space or another setting follows it.
    | (?: [^\s&,;] | [&,;] (?! \s | $ | \\? ["']? \w [\w .-]{0,40} \\? ["']? [=:] ) )++
)"""
_NOT_PROSE = r"""(?! (?:
    a | an | the | no | not | is | was | has | must | cannot | can't | could | does | and | or
    | none | null | true | false | empty | missing | require[ds] | invalid | expired | unknown | bad
    | wrong | incorrect | denied | refused | rejected | failed | error | unable | permission
    | authentication | access | connection | timeout | timed | too | try | please | option
    | waiting | ready | applying | done | cancelled | starting | running | off | parked | gone
    | yes | unbound | parameter | expected | unexpected | token | dial | []})<] | '\W'
) [.,:;)]? (?: \s | $ ) )"""
"""Rules out ordinary words after a name, as in "invalid token: expired" or "VM token: running"."""

_NEXT_WORD = rf"(?: {_QUOTE} , [ ]? | [ ]{{1,8}} )"
"""The separator between two words of a command, written as a line or printed as a list."""
_SCHEMES = r"(?: bearer | basic | token | negotiate | ntlm | digest | oauth | aws4-[\w-]{1,20} )"
_PARAMETER = r"""[\w.-]{1,80} = (?: \\?" [^"\n]{0,1000} " | [^\s,;"']*+ )"""

_SHORT_FLAGS = {
    r"ipmitool": "P k",
    r"sshpass|fence_\w{1,30}|ipmipower|racadm|mongo(?:sh)?|(?:docker|podman)\W{1,4}login": "p",
    r"mysql(?:dump|admin)?|mariadb": "p",
    r"curl": "[fgikLsSv]{0,8}u|-user U|-proxy-user E|-cert",
    r"govc": "u",
    r"iscsiadm": "v|-value",
    r"smbclient|rpcclient": "U",
    r"redis-cli": "a",
    r"ldap(?:search|add|modify|whoami)": "w",
    r"secret-set-value": "-base64",
    r"ceph|rbd": "-key",
}
"""Flags that carry a password for some programs, and a port or the like for others. A space
separates flags that one command can have together."""

_POSITIONS = {"secret-set-value": 1, "set-user-password": 2, "user set password": 1}
"""Commands that take a password as a positional argument, and how many arguments precede it."""
_GAP = rf"(?: {_NEXT_WORD} (?: {_QUOTE} )? )"
_OPTIONS = rf"(?: {_GAP} -- [\w-]{{1,20}}+ ){{0,4}}+"
_IN_QUERY = r"(?<= \\u0026 )"
"""After an `&` that JSON has escaped."""

_FORMS = [
    # A PEM block, which may have been cut short.
    r"""-----BEGIN [ A-Z0-9]{0,30} PRIVATE [ ] KEY [ A-Z]{0,10} -----
        (?P<secret> (?s: .*? ) (?= -----END | \Z ) )""",
    # A PEM block whose start is cut off.
    r"""\A (?P<secret> (?s: .*? )
        (?<! \*\*\* ) -----END [ A-Z0-9]{0,30} PRIVATE [ ] KEY [ A-Z]{0,10} ----- )""",
    # The login in a URL. Its password may hold a slash, but digits before one are a port.
    r""": (?: \\{0,7} / ){2} (?P<secret>
        (?: [^/\s:@\[]*+ : (?! \d*+ \\*+ / ) [^\s@]{0,200} )?+ (?= @ ) [^/\s]* | [^/\s]+ ) @""",
    r"(?<= \w ) : (?P<secret> \S{1,200}? ) @ (?: tcp | unix ) \(",
    rf"(?: [?&:] | {_IN_QUERY} ) key = (?P<secret> [^\s&\"']+ )",
    # QEMU's secret objects, and SQL.
    rf"\b secret (?: {_QUOTE} )? , \S{{0,200}}? \b data (?: {_QUOTE} )? [=:] {_VALUE}",
    rf"(?i: \b (?: password | identified [ ] by ) [ ] E? (?= ' ) {_VALUE} )",
    # A row of a table.
    rf"(?i: \| [ ] [\w-]{{0,40}}? {_NAME} [ ]++ \| [ ]++ (?P<secret> \S++ (?: [ ] [^\s|]++ )*+ ) )",
    # Headers whose value has several words.
    rf"""(?i: (?: authorization | cookie ) (?: {_QUOTE} )? [ ]? [=:] [ ]{{0,8}} (?P<secret>
        (?: {_SCHEMES} [ ] )? {_PARAMETER} (?: [,;] [ ]? {_PARAMETER} )*+
        | {_SCHEMES} [ ]{{1,8}} [^\s,;"']+ ) )""",
    # A scheme alone counts if what follows is no plain word.
    r"""\b (?: [Bb]earer | Basic (?= [ ] [\w+/=]{8} ) ) [ ]
        (?! [A-Z]? [a-z-]{1,19} (?: [^\w+/=.~-] | \.? (?: \s | $ ) ) | realm= | error= )
        (?P<secret> [\w+/=.~-]+ )""",
    # A setting that is quoted as a whole, so that its value may have spaces.
    rf"""(?i: (?P<quote> ["'] ) [\w.-]{{0,40}}? {_NAME} = (?! {_QUOTE} )
        (?P<secret> [^\s&"']{{1,200}}+ [ ] (?: (?! (?P=quote) ) . ){{1,200}}+ ) (?P=quote) )""",
    # A value on the next line, or in a field of its own beside the name's.
    rf"""(?i: {_NAME} (?: {_QUOTE} [ ]? : (?= [ \r]{{0,8}} \n )
            | (?: {_QUOTE} )? ,? \s{{0,80}}+ (?<! \w ) (?: {_QUOTE} )? value
            (?: {_QUOTE} )? [ ]? [=:] )
        \s{{0,80}}+ {_NOT_PROSE} {_VALUE} )""",
    # Settings, in a query, an environment, a connection string, JSON, YAML or an XML attribute.
    rf"""(?i: (?: {_NAME} | (?: \b | {_IN_QUERY} ) (?! pwd=/ ) {_SHORT_NAME} (?= = | {_QUOTE} ) )
        (?: {_QUOTE} )? [ ]{{0,8}} (?: => | = | :(?!:) (?! [ ]{{1,8}}+ (?! {_NOT_PROSE} ) ) )
        [ ]{{0,8}} {_VALUE} )""",
    rf"(?i: < [\w:-]{{0,40}}? {_NAME} > (?: <!\[CDATA\[ )?+ (?P<secret> [^<]+? ) (?: \]\]> )? </ )",
    rf"""(?i: (?<! [\w-] ) - [\w-]{{0,40}}? (?: {_NAME} | (?<= - ) {_SHORT_NAME} ) {_NEXT_WORD}
        (?! (?: {_QUOTE} )? - ) {_NOT_PROSE} {_VALUE} )""",
    *(
        rf"""\b (?: {programs} ) [\s"'\\] [^\n|]{{0,400}}? (?<! [\w-] ) - (?: {flags} )
            (?: {_NEXT_WORD} | = )?+ (?! (?: {_QUOTE} )? - ) {_VALUE}"""
        for programs, all_flags in _SHORT_FLAGS.items()
        for flags in all_flags.split()
    ),
    *(
        rf"""\b {command.replace(" ", _GAP)} (?: {_OPTIONS} {_GAP} [^\s"'\\]{{1,200}}+ ){{{before}}}
            {_OPTIONS} {_NEXT_WORD} {_NOT_PROSE} {_VALUE}"""
        for command, before in _POSITIONS.items()
    ),
    r"""(?<! [\w-] ) (?P<secret>
        eyJ [\w-]{8,}+ \. [\w-]++ \. [\w.-]*+                           # JSON Web Token
        | gAAAAA [\w=-]{40,}                                            # OpenStack
        | AQ [A-Za-z0-9+/]{36} ==                                       # Ceph
        | (?: AKIA | ASIA ) [A-Z0-9]{16} \b                             # AWS
        | AIza [\w-]{35} | ya29 \. [\w.-]{20,}                          # Google
        | gh[pousr]_ [A-Za-z0-9]{30,} | github_pat_ \w{30,} | glpat- [\w-]{20,}
        | xox[abeprs]- [\w-]{10,}                                       # Slack
        | hv[sbr] \. [\w-]{20,}                                         # Vault
        | sk- (?: [a-z0-9]{1,8} - ){0,2} [A-Za-z0-9_]{20} [\w-]* | [sr]k_live_ \w{16,}
        | \$ (?: [156y] | 2[aby] ) \$ [\w./$=]{20,}                     # A password's hash
    )""",
]


@functools.cache
def _patterns() -> list[re.Pattern[str]]:
    """Compiled on first use, since most commands never need them."""
    return [re.compile(form, re.VERBOSE | re.MULTILINE) for form in _FORMS]


def blanked(text: str) -> str:
    """Replace each credential in the text with `***`, and remove terminal colour codes."""
    text = re.sub(r"\x1b\[[0-9;]*+[mK]", "", text)
    for pattern in _patterns():
        text = pattern.sub(_blank, text)
    return text


def _blank(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return match.string[match.start() : start] + BLANK + match.string[end : match.end()]
