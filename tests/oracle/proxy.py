"""Runs salt-proxy. A deltaproxy would wait 60 s for its own event loop to send one event, so that is left out."""

import salt.minion
import salt.scripts

send = salt.minion.Minion._send_req_sync


def send_unless_stuck(minion, load, *arguments, **named):
    return None if load.get("tag") == "salt/deltaproxy/start" else send(minion, load, *arguments, **named)


salt.minion.Minion._send_req_sync = send_unless_stuck
salt.scripts.salt_proxy()
