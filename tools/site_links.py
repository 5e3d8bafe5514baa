"""A MkDocs hook. The manual links to files outside docs/, such as examples, so this gives each a page in the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"

RELATIVE_LINK = re.compile(r"(?<=\]\()[^):#\s]+(?=[)#])")


def uri_of(path: Path) -> str:
    """Where a file of the repository is in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix() if path.is_file() else "index.md"
    # Web servers often hide names that start with a dot.
    name = path.relative_to(ROOT).as_posix().lstrip(".")
    return f"repository/{name.removesuffix('.md')}.md"


def markdown_of(path: Path) -> str:
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        names = sorted(one.name for one in path.iterdir() if not one.name.startswith((".", "_")))
        return title + "".join(f"- [{name}]({name})\n" for name in names)
    return path.read_text() if path.suffix == ".md" else f"{title}````{path.suffix[1:]}\n{path.read_text()}````\n"


def target_of(link: str, source: Path) -> Path | None:
    """A broken link has none. It is left as it is, for MkDocs to report."""
    target = ((source if source.is_dir() else source.parent) / link).resolve()
    return target if target.exists() else None


def relinked(markdown: str, source: Path) -> str:
    def replace(link: re.Match[str]) -> str:
        target = target_of(link[0], source)
        return posixpath.relpath(uri_of(target), posixpath.dirname(uri_of(source)) or ".") if target else link[0]

    return RELATIVE_LINK.sub(replace, markdown)


def on_files(files: Files, config: MkDocsConfig) -> None:
    unread = [DOCS / file.src_uri for file in files.documentation_pages()]
    for source in unread:
        for link in RELATIVE_LINK.findall(markdown_of(source)):
            if (target := target_of(link, source)) and uri_of(target) not in files.src_uris:
                content = relinked(markdown_of(target), target)
                files.append(
                    File.generated(config, uri_of(target), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
                )
                unread.append(target)


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    return markdown if page.file.generated_by else relinked(markdown, DOCS / page.file.src_uri)
