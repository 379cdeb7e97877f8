"""Turn simcal's docstrings, which are plain text for `help`, into Markdown."""

import re

import griffe

import simcal

EXAMPLE = re.compile(r"^(>>> .*(?:\n.+)*)", re.MULTILINE)
# Examples, indented tables and formulas, and words in backticks already mean the same in Markdown.
VERBATIM = re.compile(r"(^>>> .*(?:\n.+)*|(?<=\n\n) {4}.*(?:\n.+)*|`[^`]+`)", re.MULTILINE)


def _prose(text: str) -> str:
    """Keep the signs of a formula from being read as markup, and link the manual's pages."""
    text = re.sub(r"[*\[\]]", r"\\\g<0>", text).replace("<", "&lt;")
    return re.sub(r"docs/([\w-]+\.md)", r"[\g<0>](../\1)", text)


def _verbatim(text: str) -> str:
    """Fence an example, and link a public class."""
    name = text.strip("`")
    # A word in lower case, such as `stress`, is as often an argument or a variable as it is a function.
    if name in simcal.__all__ and name[0].isupper():
        return f"[{text}][sc.{name}]"
    return EXAMPLE.sub(r"```pycon\n\1\n```", text)


class PlainDocstrings(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        """Show what is `lazy` as the attribute that users read."""
        for name, member in list(cls.members.items()):
            if isinstance(member, griffe.Function) and any(str(x.value) == "lazy" for x in member.decorators):
                cls.set_member(
                    name, griffe.Attribute(name, annotation=member.returns, docstring=member.docstring)
                )

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            parts = VERBATIM.split(obj.docstring.value)
            obj.docstring.value = "".join(
                _verbatim(part) if index % 2 else _prose(part) for index, part in enumerate(parts)
            )
