"""Starts the plug-in host, on the settings in this file's directory."""

import os

from saltern_host.server import serve

serve(os.path.dirname(__file__))
