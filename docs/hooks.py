"""MkDocs hooks that make the same Markdown work on GitHub and in the site.

Pages link to files outside docs/, such as the examples. The site gets a page for each, under repository/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
OUTSIDE = "repository/"
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")


def source_of(uri):
    """The repository's path of the page at `uri`."""
    return uri.removeprefix(OUTSIDE) if uri.startswith(OUTSIDE) else f"docs/{uri}"


def uri_of(path):
    """The site's page for a file of the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return OUTSIDE + path.removesuffix(".md") + ".md"


def target_of(link, uri):
    return posixpath.normpath(posixpath.join(posixpath.dirname(source_of(uri)), link))


def on_files(files, config):
    pages = list(files.documentation_pages())
    for page in pages:  # Grows as it goes, since an added page may have links too.
        for link in RELATIVE_LINK.findall(page.content_string):
            path = target_of(link, page.src_uri)
            if path.startswith("docs/") or not (ROOT / path).is_file() or uri_of(path) in files.src_uris:
                continue
            text = (ROOT / path).read_text(encoding="utf-8")
            if not path.endswith(".md"):
                text = f"# {path}\n\n````{Path(path).suffix[1:] or 'text'}\n{text}````\n"
            pages.append(File.generated(config, uri_of(path), content=text, inclusion=InclusionLevel.NOT_IN_NAV))
            files.append(pages[-1])
    return files


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri

    def relink(match):
        uri = uri_of(target_of(match[0], here))
        # A link that leads nowhere is left as it is, for MkDocs to report.
        return posixpath.relpath(uri, posixpath.dirname(here) or ".") if uri in files.src_uris else match[0]

    return RELATIVE_LINK.sub(relink, markdown).replace("```python notest", "```python")
