"""External authentication and its tokens."""

from typing import Any

import salt.auth

from .checks import require_login_plugins
from .site import Data, Site


def authenticate(site: Site, credentials: Data) -> Data | None:
    """Returns the user and their access list, or None if the credentials are wrong."""
    auth = salt.auth.LoadAuth(site.opts)
    require_login_plugins(auth, credentials)
    verdict = auth.check_authentication(credentials, "token" if "token" in credentials else "eauth")
    if verdict["error"]:
        return None
    return {"user": verdict["username"], "acl": verdict["auth_list"] or []}


def mk_token(site: Site, credentials: Data) -> Any:
    auth = salt.auth.LoadAuth(site.opts)
    require_login_plugins(auth, credentials)
    return auth.mk_token(credentials) or ""


def get_token(site: Site, token: str) -> Any:
    return salt.auth.LoadAuth(site.opts).get_tok(token)
