"""Find the markers in the outlines of chat templates, and the position that each one has."""

import re
from collections.abc import Collection, Iterable, Iterator

from ...core.errors import ModelError
from ..kinds import SPEAKERS, infer_kind
from . import go, jinja
from .frames import iter_frames
from .jinja import BRANCH, BREAK, CONTENT, PLACEHOLDERS, ROLE, ROLES, VALUE, Outline, build_outline
from .slicing import SliceAnalysis
from .transforms import find_transforms

# The longest known template has 156,000 characters, and none has 100 markers.
MAX_TEMPLATE_LENGTH = 1_000_000
MAX_MARKERS = 2_000

# Syntax that is used only for tokens: <|x|> <｜x｜> <|x> <x|> [|x|] <#x#> <<X>> ◁x▷
_NAME = r"[\w/][\w▁:/.|-]{0,60}"
_DISTINCTIVE = re.compile(
    rf"<[|｜]{_NAME}[|｜]?>|<{_NAME}\|>|<\|[!-/]\|>|[\[〈]\|{_NAME}\|[\]〉]|<#{_NAME}#>|◁{_NAME}▷"
    r"|<</?[A-Z_]{2,60}>>|｜[A-Z]{2,60}｜(?!>)"
)
# These are as likely to be XML in a tool's schema, or a placeholder in the template's instructions.
_TAG = re.compile(r"(?<!<)</?[^\W\d][\w:|-]{0,60}>|\[/?[A-Z][A-Z_ ]{0,60}\]|【\w{1,60}】")
_WORDS = r"[^\W\d_]\w{0,20}(?: \w{1,20}){0,3}"
_LABEL = re.compile(
    rf"(?<![^\n>\]{PLACEHOLDERS}]) ?((?:[#@]{{2,4}} ?)?{_WORDS}[:：]|[#@]{{2,4}} ?{_WORDS}(?=\n))"
)
_HEADER = re.compile(
    rf" ?(?:{ROLE}|(?:system|user|assistant|model)(?:[\n<\[{PLACEHOLDERS}]|$))", re.IGNORECASE
)
# `<turn role="user">` is matched by its prefix, which covers any role and any further attribute.
_SPEAKER = "(?:system|user|assistant|human)"
_ROLE_ATTRIBUTE = re.compile(
    rf"""<[\w:-]{{1,30}} \w{{1,20}}=(?=["']?{_SPEAKER}\b)|<{_SPEAKER} \w{{1,20}}=""", re.IGNORECASE
)
# Tags with nothing between them, as in `</text></turn><turn><text>`.
_TAG_RUN = re.compile(rf"(?:(?:{_TAG.pattern})\s{{0,16}}){{2,12}}")
# Markers of custom templates: `[user]` `{{/bot}}` `<<Q>>`, `== User ==` `@user` `user>`.
_OPEN, _CLOSE = r"<\[{(«‹⟦⟨〈《「", r">\]})»›⟧⟩〉》」"
_ENCLOSED = re.compile(rf"[{_OPEN}]{{1,3}}[ /|*#]{{0,3}}{_WORDS}[ /|*#:]{{0,3}}[{_CLOSE}]{{1,3}}")
_SYMBOLS = rf"[^\w\s.,;!?'\"{_OPEN}{PLACEHOLDERS}]{{1,8}}"
_DECORATED = re.compile(
    rf"(?<![^\n{PLACEHOLDERS}]) ?({_SYMBOLS} ?{_WORDS}(?: ?{_SYMBOLS})?|{_WORDS} ?{_SYMBOLS})"
)
_TRANSCRIPT_SPEAKERS = SPEAKERS | {"agent"}
_MAX_GAP_CHARACTERS = 16  # the most whitespace between a marker and what it frames


def _deduplicate_markers(markers: list[str]) -> list[str]:
    """Return `markers` without duplicates. Raise `ModelError` if over `MAX_MARKERS` remain."""
    distinct = list(dict.fromkeys(markers))
    if len(distinct) > MAX_MARKERS:
        raise ModelError(f"the chat template is over the limit of {MAX_MARKERS:,} markers")
    return distinct


def _parse_tags(source: str) -> list[tuple[str, str]]:
    source = re.sub(f"[{PLACEHOLDERS}]", "", source.replace("\r\n", "\n"))
    return list(go.iter_tags(source) if go.is_go_template(source) else jinja.iter_tags(source))


class TemplateAnalysis:
    """The combined outlines of all of a model's chat templates."""

    def __init__(
        self, sources: Iterable[str], named_tokens: dict[str, str], prompts: Iterable[str] = ()
    ) -> None:
        """`sources` are template texts. `prompts` are outlines of prompts rendered by a server."""
        distinct, printed = dict.fromkeys(sources), dict.fromkeys(prompts)
        if sum(map(len, [*distinct, *printed])) > MAX_TEMPLATE_LENGTH:
            raise ModelError(
                f"the chat template is over the limit of {MAX_TEMPLATE_LENGTH:,} characters"
            )
        parsed = list(map(_parse_tags, distinct))
        outlines = [build_outline(tags, named_tokens) for tags in parsed]
        templates = [(tags, o.constants) for tags, o in zip(parsed, outlines, strict=True)]
        self.transforms = find_transforms(templates)
        self._slices = [SliceAnalysis(*template) for template in templates]
        self.reverses_text = any(analysis.reverses_text for analysis in self._slices)
        outlines += [Outline(prompt, {}, "", []) for prompt in printed]
        self._text_without_roles = BREAK.join(outline.text for outline in outlines)
        self.text = BREAK.join(
            (self._text_without_roles, *(outline.text_with_roles for outline in outlines))
        )
        if len(self.text) > 4 * MAX_TEMPLATE_LENGTH:  # a long constant, printed repeatedly
            raise ModelError(
                f"the chat template prints over {4 * MAX_TEMPLATE_LENGTH:,} characters"
            )
        self.stripped_directives = _deduplicate_markers(
            [text for outline in outlines for text in outline.stripped_directives]
            + self.transforms.deletions
        )
        self._frames = [frame for outline in outlines for frame in iter_frames(outline.text)]
        self._role_constants = [
            value for outline in outlines for value in outline.constants.get("role", ())
        ]
        self._declared_tokens = [
            value
            for outline in outlines
            for name, values in outline.constants.items()
            for value in values
            if name.lower().endswith("_token") and name not in named_tokens
        ]
        self.prints_keys_as_tags = f"<{VALUE}>" in self.text

    def find_unsafe_operation(self, spellings: Collection[str]) -> str:
        """Return an operation that can form one of `spellings` from clean text, or ""."""
        return next(filter(None, (s.find_unsafe_operation(spellings) for s in self._slices)), "")

    def find_distinctive_markers(self) -> list[str]:
        """Return the markers whose syntax is unambiguous, wherever they are in the template."""
        markers = _deduplicate_markers(_DISTINCTIVE.findall(self.text))
        # MiniMax's `]~b]` has no recognizable syntax, but is assigned to a `*_token` variable.
        symbol_delimited = re.compile(r"[^\w\s]\S*[^\w\s]")
        return markers + [
            value
            for value in _deduplicate_markers(self._declared_tokens)
            if symbol_delimited.fullmatch(value) and value.count("<") < 2
        ]

    def find_framing_tags(self) -> Iterator[str]:
        """Yield the markers of common syntax, such as XML tags, that frame a message or turn."""
        tags = _deduplicate_markers(_TAG.findall(self.text))
        content_adjacent_tags = {
            tag
            for run in _TAG_RUN.finditer(self.text)
            if CONTENT in self._get_neighbours(*run.span())
            for tag in _TAG.findall(run[0])
        }
        yield from _deduplicate_markers(_ROLE_ATTRIBUTE.findall(self.text))
        for tag in tags:
            paired_tag = tag.replace("/", "", 1) if tag[1] == "/" else f"{tag[0]}/{tag[1:]}"
            if any(
                t in content_adjacent_tags or self._is_framing_tag(t)
                for t in {tag, paired_tag}
                if t in tags
            ):
                yield tag

    def find_frame_delimiters(self) -> list[str]:
        """Return the paired delimiters of sections, such as `<BEGIN CONVERSATION>`."""
        return _deduplicate_markers(
            [delimiter for frame in self._frames for delimiter in (frame.opener, frame.closer)]
        )

    def find_transcript_labels(self) -> list[str]:
        """Return the speakers' labels, if the template quotes the messages inside a frame."""
        if not any(frame.encloses_input for frame in self._frames):
            return []
        labels = [
            label
            for label in self.find_labels()
            if not _TRANSCRIPT_SPEAKERS.isdisjoint(re.findall(r"\w+", label.lower()))
            and any(self._get_neighbours(*span)[1] == CONTENT for span in self._iter_spans(label))
        ]
        if self._role_constants and f"{ROLE}:" in self.text:
            # The template prints its own variable `role`, not the role of the message.
            labels = [label for label in labels if label[:-1] not in ROLES]
            labels += [f"{value}:" for value in self._role_constants]
        return labels

    def find_labels(self) -> list[str]:
        """Return the labels, such as `### Instruction:` and `USER:`, that introduce a message."""
        labels = []
        for label in _LABEL.finditer(self.text):
            before, after = self._get_neighbours(label.start(1), label.end(1))
            is_speaker = not SPEAKERS.isdisjoint(label[1].lower().strip("#@:： ").split())
            opens_turn = before == BRANCH or (is_speaker and label[1][-1] in ":：")
            if after == CONTENT or (opens_turn and after in PLACEHOLDERS):
                labels.append(label[1])
        return _deduplicate_markers(labels)

    def find_custom_markers(self) -> list[str]:
        """Return the bracketed or symbol-decorated words adjacent to a message's content."""
        spans = [match.span() for match in _ENCLOSED.finditer(self.text)]
        spans += [match.span(1) for match in _DECORATED.finditer(self.text)]
        markers = []
        for start, end in spans:
            before, after = self._get_neighbours(start, end)
            marker = self.text[start:end]
            is_isolated = before in PLACEHOLDERS and after in PLACEHOLDERS
            frames_content = CONTENT in (before, after) or (
                is_isolated and BRANCH in (before, after)
            )
            # `# Tools` is a heading in the template's own prose, and common in Markdown.
            if frames_content and (not marker.startswith("# ") or marker[2:].lower() in SPEAKERS):
                markers.append(marker)
        # What `replace` searches for is next to the content in the outline, but is not printed.
        operands = [*self.stripped_directives, *(old for old, _ in self.transforms.substitutions)]
        return _deduplicate_markers(
            [marker for marker in markers if not any(marker in operand for operand in operands)]
        )

    def opens_header(self, marker: str) -> bool:
        """Return whether a role name follows `marker`."""
        return any(_HEADER.match(self.text, end) for _, end in self._iter_spans(marker))

    def opens_turn(self, marker: str) -> bool:
        """Return whether `marker` is the first output for some role."""
        return any(self._get_neighbours(*span)[0] == BRANCH for span in self._iter_spans(marker))

    def touches_content(self, marker: str) -> bool:
        return any(CONTENT in self._get_neighbours(*span) for span in self._iter_spans(marker))

    def opens_message(self, marker: str) -> bool:
        """Return whether `marker` is the only output before some role's content."""
        return any(
            self._get_neighbours(*span) == (BRANCH, CONTENT) for span in self._iter_spans(marker)
        )

    def is_built_from_role(self, marker: str) -> bool:
        """Return whether the template composes `marker` from a message's role."""
        return any(
            re.sub(role, ROLE, marker, count=1, flags=re.IGNORECASE) in self._text_without_roles
            for role in ROLES
            if role in marker.lower()
        )

    def _is_framing_tag(self, tag: str) -> bool:
        if self.opens_header(tag) or self.opens_turn(tag) or self.touches_content(tag):
            return True
        # Elsewhere the name must say that it is markup: `<tool_call>`, but not `<description>`.
        return infer_kind(tag) not in (None, "fim") and any(
            side in PLACEHOLDERS
            for span in self._iter_spans(tag)
            for side in self._get_neighbours(*span)
        )

    def _iter_spans(self, marker: str) -> Iterator[tuple[int, int]]:
        start = self.text.find(marker)
        while start >= 0:
            yield start, start + len(marker)
            start = self.text.find(marker, start + len(marker))

    def _get_neighbours(self, start: int, end: int) -> tuple[str, str]:
        """Return the nearest non-space characters before `start` and after `end`, or `BREAK`."""
        before = self.text[max(0, start - _MAX_GAP_CHARACTERS) : start].rstrip()[-1:]
        return before or BREAK, self.text[end : end + _MAX_GAP_CHARACTERS].lstrip()[:1] or BREAK
