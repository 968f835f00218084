"""Runs this environment's uv with pip's settings, which uv does not read: mirrors, certificates and pins."""

import ast
import os
import subprocess
import sys

VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}


def pip_settings():
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = [line.split("=", 1) for line in listing.splitlines()]
    return {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # A later section overrides an earlier one.
        for name, value in pairs
        if name.startswith(section)
    }


def main():
    settings = pip_settings()
    # Like pip, take the best version from any index, and not from the first that has the package.
    translated = {"UV_INDEX_STRATEGY": "unsafe-best-match"}
    for name, variable in VARIABLES.items():
        if name in settings:
            translated[variable] = ("," if name == "find-links" else " ").join(settings[name].split())
    offline = settings.get("no-index", "").lower() in ("1", "true", "yes", "on")
    command = [sys.executable, "-m", "uv", *sys.argv[1:], *["--no-index"] * offline]
    os.execve(sys.executable, command, translated | dict(os.environ))


if __name__ == "__main__":
    main()
