"""Keep the secrets that an address may hold out of messages and files."""

import re

# A secret key may hold a slash. What follows a colon is a port if it is a number.
_USER = re.compile(
    r"(?<=://)[^/@:]*:(?!\d+/)[^@]*@|(?:(?<=http://)|(?<=https://)|(?<=s3://))[^/]*@", re.IGNORECASE
)
_SIGNED_QUERY = re.compile(
    r"\?(.*&)?[^=&]*(sig|token|key|credential|secret|pass|auth)[^=&]*=.*", re.IGNORECASE | re.DOTALL
)

HAS_CREDENTIALS = (
    "holds credentials, which would be recorded with it. Take them out of the address, and set "
    "them in the environment or in the storage's own config"
)


def without_credentials(text: str) -> str:
    """Blank out an address's user and password, and a query that signs it."""
    if "://" not in text:
        return text
    return _SIGNED_QUERY.sub("?***", _USER.sub("***@", text))
