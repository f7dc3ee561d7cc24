"""Chromium, driven by Playwright."""

import contextlib
import os
import platform
import shutil

from playwright.sync_api import sync_playwright

from gpubus_cli.install.debian import cache_dir, unpack

_PACKAGES = ["chromium-headless-shell", "fonts-dejavu-core"]


@contextlib.contextmanager
def chromium():
    """The one on PATH, or else Debian's, fetched once. Raises `UserError` if there is neither."""
    program, env = shutil.which("chromium"), dict(os.environ)
    if program is None:
        root = unpack(_PACKAGES, cache_dir() / "chromium", dependencies=True)
        program = root / "usr/lib/chromium/chromium-headless-shell"
        libraries = root.glob(f"**/lib/{platform.machine()}-linux-gnu")
        folders = [folder for top in libraries for folder in (top, top / "pulseaudio")]
        fonts = root / "fonts.conf"
        fonts.write_text(
            f"<fontconfig><dir>{root}/usr/share/fonts</dir><cachedir>{root}/cache</cachedir>"
            f'<include ignore_missing="yes">{root}/etc/fonts/conf.avail</include></fontconfig>'
        )
        env |= {"LD_LIBRARY_PATH": ":".join(map(str, folders)), "FONTCONFIG_FILE": str(fonts)}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, env=env)
        yield browser
        browser.close()
