"""Why a provider refused or failed a request.

The body is read before the status, which misleads: a bad key can be a 400, an empty account a 429, and any error
a 200. Messages are searched where a provider has no code for a case, but never kept.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from unstall.dialects.base import Category, ProviderError
from unstall.dialects.framing.payload import Json, count, identifier, load, mapping, mappings, text

MAX_ERROR_BYTES = 1 << 20
MAX_MESSAGE_CHARS = 2000
MAX_RETRY_AFTER_SECONDS = 7 * 24 * 3600.0

# Codes are compared in lower case, without punctuation and without Bedrock's "Exception".
_DECISIVE = {
    Category.BILLING: """insufficientquota creditbalanceexhausted billingerror billinghardlimitreached billingnotactive
        billingdisabled insufficientbalance insufficientcredits paymentrequired servicequotaexceeded budgetexceeded
        usagelimitreached usagenotincluded""",
    Category.AUTH: """authenticationerror permissionerror invalidapikey apikeyinvalid apikeyexpired unauthenticated
        unauthorized permissiondenied accessdenied unrecognizedclient expiredtoken invalidsignature tokenexpired""",
    Category.MODEL_NOT_FOUND: """modelnotfound deploymentnotfound unknownmodel invalidmodel modelnotsupported
        modeldecommissioned""",
    Category.RATE_LIMIT: """ratelimitexceeded ratelimiterror ratelimitreached ratelimited slowdown resourceexhausted
        throttling toomanyrequests""",
    Category.OVERLOADED: """overloadederror overloaded serverisoverloaded unavailable serviceunavailable
        serviceunavailableerror modelnotready""",
    Category.INVALID_REQUEST: "contextlengthexceeded requesttoolarge contentfilter invalidprompt",
    Category.SERVER_ERROR: "modeltimeout modelstreamerror modelerror",
}
# Providers put these on errors of any kind, so the status knows better.
_VAGUE = {
    Category.INVALID_REQUEST: """invalidrequesterror invalidrequest invalidargument failedprecondition validation
        badrequest badrequesterror notfound notfounderror resourcenotfound""",
    Category.SERVER_ERROR: """servererror apierror timeouterror internal internalerror internalserver
        internalservererror deadlineexceeded""",
}
_BY_DECISIVE_CODE, _BY_VAGUE_CODE = (
    {code: category for category, codes in table.items() for code in codes.split()} for table in (_DECISIVE, _VAGUE)
)
_BY_STATUS = {
    401: Category.AUTH,
    402: Category.BILLING,
    403: Category.AUTH,
    407: Category.AUTH,
    408: Category.SERVER_ERROR,
    424: Category.SERVER_ERROR,
    429: Category.RATE_LIMIT,
    503: Category.OVERLOADED,
    529: Category.OVERLOADED,
}

# Not the bare words "billing" or "quota": Gemini uses both for a per-minute limit.
_NO_MONEY = re.compile(
    r"credit balance is too low|spend(ing)? (limit|cap)|specified (\w+ )?api usage limits"
    r"|insufficient (balance|credits)"
)
_BAD_KEY = re.compile(r"(incorrect|invalid) (x-)?api[ -]key|api key (not valid|expired)")
_NO_MODEL = re.compile(
    r"^model: \S+$|\b(unknown|invalid|no such) model\b|not a valid model|model identifier is invalid"
    r"|\bmodel(s/\S+| \S+)? (is |was )?(not found|does not exist)"
)

_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_KEY_LIKE = re.compile(r"^(sk|gsk|xai|pk)[-_]|^AIza|^A[KS]IA|\d.*\d.*\d.*\d")
_PUNCTUATION = re.compile(r"[_.-]")
_REQUEST_ID_HEADERS = (
    "request-id",
    "apim-request-id",
    "x-request-id",
    "x-amzn-requestid",
    "x-generation-id",
    "x-ds-trace-id",
    "mistral-correlation-id",
    "x-litellm-call-id",
    "x-oai-request-id",
    "x-github-request-id",
)


def categorize(status: int, headers: Mapping[str, str], body: bytes) -> ProviderError:
    """Describe an error response of any dialect. Header names are in lower case, and the body is decoded."""
    document = load(body) if len(body) <= MAX_ERROR_BYTES else None
    if isinstance(document, list) and document:  # Gemini wraps the error of an array stream in an array.
        document = document[0]
    name = headers.get("x-amzn-errortype", "").partition(":")[0]
    error = describe(mapping(document), status=status, name=name)
    delay = _retry_after(headers)
    return error if delay is None else ProviderError(error.category, error.code, delay)


def describe(document: Json, *, status: int = 200, name: str = "") -> ProviderError:
    """Describe a parsed error, in-band or not. `name` is a code that came beside it."""
    error = mapping(document.get("error")) or mapping(document.get("detail")) or document
    details = mappings(error.get("details"))
    candidates = [
        name,
        *(detail.get("reason") for detail in details),
        mapping(error.get("details")).get("error_code"),
        *(error.get(key) for key in ("code", "status", "type")),
        text(error.get("__type")).rpartition("#")[2],
    ]
    codes = [code for code in map(text, candidates) if _is_code(code)]
    message = next(filter(None, (text(error.get(key)) for key in ("message", "Message", "error", "detail"))), "")
    category = _category(codes, message[:MAX_MESSAGE_CHARS].lower(), _stated_status(error, document) or status)
    delays = (_seconds(text(detail.get("retryDelay")).removesuffix("s")) for detail in details)
    return ProviderError(category, next(iter(codes), None), next((d for d in delays if d is not None), None))


def request_id(headers: Mapping[str, str]) -> str | None:
    """The id by which the provider's support knows this request."""
    return next(filter(None, (identifier(headers.get(name)) for name in _REQUEST_ID_HEADERS)), None)


def _is_code(value: str) -> bool:
    return value != "error" and _CODE.fullmatch(value) is not None and not _KEY_LIKE.search(value)


def _category(codes: list[str], message: str, status: int) -> Category:
    names = [_PUNCTUATION.sub("", code).lower().removesuffix("exception") for code in codes]
    if any(name.endswith(("spendlimitexceeded", "spendlimitreached")) for name in names):
        return Category.BILLING
    if status < 500 and _NO_MONEY.search(message):
        return Category.BILLING
    for name in names:
        if name in _BY_DECISIVE_CODE:
            return _BY_DECISIVE_CODE[name]
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    if status >= 500:
        return Category.SERVER_ERROR
    if _BAD_KEY.search(message):
        return Category.AUTH
    if _NO_MODEL.search(message):
        return Category.MODEL_NOT_FOUND
    if status >= 400:
        return Category.INVALID_REQUEST
    return next((_BY_VAGUE_CODE[name] for name in names if name in _BY_VAGUE_CODE), Category.UNKNOWN)


def _stated_status(error: Json, document: Json) -> int | None:
    """The HTTP status that the body names, as gateways and in-band errors do."""
    for source in (error, document):
        for key in ("code", "status", "status_code"):
            value = source.get(key)
            if isinstance(value, str) and len(value) == 3 and value.isdecimal():
                value = int(value)
            if (status := count(value)) and 400 <= status < 600:
                return status
    return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    # Azure sends "retry-after-ms: 0" beside "retry-after: 1", and means the latter.
    if precise := _seconds(headers.get("retry-after-ms", ""), per_second=1000):
        return precise
    value = headers.get("retry-after", "")
    if (seconds := _seconds(value)) is not None:
        return seconds
    until, now = _date(value), _date(headers.get("date", ""))
    if until and now:
        return min(max((until - now).total_seconds(), 0.0), MAX_RETRY_AFTER_SECONDS)
    return precise


def _seconds(value: str, per_second: int = 1) -> float | None:
    try:
        seconds = float(value) / per_second
    except ValueError:
        return None
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds >= 0 else None


def _date(value: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
