"""MkDocs hooks for the links that leave docs/. Pages link to files as a git host expects."""

import logging
import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
OUTSIDE_PAGES = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "examples.md": ROOT / "examples/README.md",
}
"""Pages that lie outside docs/, by their names in the site."""
SITE_PATHS = {source: DOCS / name for name, source in OUTSIDE_PAGES.items()}
CODE_OR_LINK = re.compile(r"(?s)```.*?```|\[(?P<text>[^][]*)\]\((?P<path>[^)#:]+)(?P<anchor>#[^)]*)?\)")

log = logging.getLogger("mkdocs.hooks.site_links")  # under `strict`, a warning fails the build


def on_files(files, config):
    for name, source in OUTSIDE_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(source)))
    return files


def on_page_markdown(markdown, page, **_):
    """Point links at the site's pages, which MkDocs then checks. Check other files here, and name them."""
    in_site = DOCS / page.file.src_uri
    source = OUTSIDE_PAGES.get(page.file.src_uri, in_site)

    def rewrite(match):
        if not match["path"]:
            return match[0]
        target = (source.parent / match["path"]).resolve()
        target = SITE_PATHS.get(target, target)
        if target.is_relative_to(DOCS):
            return f"[{match['text']}]({os.path.relpath(target, in_site.parent)}{match['anchor'] or ''})"
        if not target.exists():
            log.warning("%s links to %s, which does not exist", source.relative_to(ROOT), match["path"])
        path = os.path.relpath(target, ROOT)
        return f"`{path}`" if path.endswith(match["text"].strip("`")) else f"{match['text']} (`{path}`)"

    return CODE_OR_LINK.sub(rewrite, markdown)
