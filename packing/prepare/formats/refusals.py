"""Rows that would teach the wrong thing, and the signs of it in a text: an unfilled placeholder, or a rendered chat.

A row is refused only after the operators, which may remove or mend it. Until then it holds its `refusals`: each reason
under its subject, which is a column, a marker or RENDERED_CHAT.
"""

import re
from collections.abc import Collection, Sequence

from packing.prepare.formats.columns import Context
from packing.prepare.formats.hashing import spelled
from packing.prepare.rows import Row

RENDERED_CHAT = "a rendered chat"

# `word` is a spelling that prose and HTML have too. Qwen-VL's <img> holds a path. The lookahead is for speed.
MARKER = re.compile(
    r"<(?=[|_]|[AaBbIiRrSsVv][A-Za-z]{2})"
    r"(?i:(?P<word>image|video|audio|speech|sound)(?:[ _-]?\d+)?>|img>[^<>\s]{1,500}</img>"
    r"|(?:\||__dj__)?(?:start_of_)?(?:image|video|audio|speech)(?:_?\d+|_?here|_pad|_placeholder|_soft_token)?\|?>"
    r"|(?:bbox|ref-object|img_context)>)"
)
_LEADING = re.compile(r"(?:\s*+<[^<>]++>)*+")
_CODE = re.compile(r"(?s)```.*?(?:```|\Z)|`[^`\n]*+`")
_CLOSED = re.compile(r"</(\w+)>")
_NAMED = re.compile(r"""["']| (?:tag|element|token|placeholder)s?\b""")
_ABOUT_HTML = re.compile(r"(?i)html|<source|<track|src=")
_ABOUT_CODE = re.compile(
    r"(?i)html|xml|svg|css|markup|browser|javascript|docker|usage:|`|<(?!think|answer|tool)[a-z][\w-]*+[ >]"
    r"|\b(?:tag|element|attribute|token|placeholder|command)s?\b"
)

_ASKER = r"(?:Human|HUMAN|human|User|USER|user|System|SYSTEM|system|Instruction|GPT4 Correct User)"
# How a chat opens under the usual templates. It is one only if an answer follows.
OPENS_A_CHAT = re.compile(
    rf"\s*+(?:<[|｜]|<(?:s|bos|BOS_TOKEN|start_of_turn|<SYS>|extra_id_\d|{_ASKER})>|\[(?:INST\]|SYSTEM_PROMPT|gMASK|\|)"
    rf"|#++ ?{_ASKER}|(?:\*\*)?{_ASKER} ?[:：]|\[\s*+\{{\s*+.(?:role|from|content)\b"
    r"|Below is an instruction|A (?:chat|conversation) between|The following is a conversation|You are )"
)
_ANSWER = re.compile(
    r"(?P<token>(?i:(?:[|｜_]>|_turn>|<\|turn>|<extra_id_1>) ?(?:assistant|model)\b"
    r"|[<\[][|｜](?:im_)?(?:assistant|bot|model|chatbot_token)[|｜][>\]])|\[/INST\])"
    r"""|(?:Assistant|ASSISTANT|\nassistant|\nResponse|\nAI|\nBot|\nGPT)(?:\*\*)? ?[:：]|<(?:bot|assistant)>"""
    r"""|## ?(?:Response|Assistant)|: ?["'](?:assistant|gpt)["']"""
)


def check_markers(turns: Sequence[tuple[str, str]], context: Context, filled: Collection[str] = ()) -> None:
    """`turns` has each text after its role. A document's role is `text`. `filled` are the row's kinds of media."""
    marked = [(role, text) for role, text in turns if "<" in text and MARKER.search(text)]
    if not marked:
        return
    rest = MARKER.sub("", "\n".join(text for _, text in turns))
    is_about_code, is_about_html = _ABOUT_CODE.search(rest), _ABOUT_HTML.search(rest)
    closed = set(_CLOSED.findall(rest.lower())) - {"img"}
    for role, whole in marked:
        text = _CODE.sub("code", whole).strip()
        leading = _LEADING.match(text).end()  # type: ignore[union-attr]
        for found in MARKER.finditer(text):
            name, (start, end) = found[0][1:-1].lower(), found.span()
            if name in closed or _NAMED.match(text, end) or any(kind in name for kind in (*filled, *context.left_out)):
                continue
            opens = start < leading and not re.fullmatch(" [a-z]", text[end : end + 2])
            ends_a_line = text[end : end + 1] in "\n" and text[max(start - 2, 0) : start].strip()[-1:] in ".?!:。？>"
            stands_apart = opens or ends_a_line
            if role == "user" and stands_apart and ("image" in name or not is_about_html):
                is_certain = True
            elif is_about_code or (found["word"] and not (opens if role == "text" else stands_apart or role == "user")):
                continue
            else:
                is_certain = not found["word"] and role not in ("text", "tool")
            marker = "<img>" if name.startswith("img>") else re.sub(r"\d+", "1", found[0])
            if not context.ignores(marker):
                reason = (
                    f"nothing in the row fills its {marker}, so the model would learn about what it never saw; "
                    f'to learn the marker as text, set `ignore: ["{marker}"]`'
                )
                context.refuse(found[0], reason, is_certain=is_certain)


def check_document(text: str, context: Context) -> None:
    check_markers([("text", text)], context)
    if OPENS_A_CHAT.match(text) and (answer := _ANSWER.search(text)):
        reason = (
            "the text looks like a chat that is already rendered, so its questions would be learnt too; to learn all "
            "of it, set `loss: all`, or else give its turns as `messages`, with a `convert` function"
        )
        context.refuse(RENDERED_CHAT, reason, is_certain=bool(answer["token"]))


def is_about_text(subject: str) -> bool:
    return subject == RENDERED_CHAT or subject.startswith("<")


def without_refusals(row: Row, reads: Collection[str]) -> Row:
    """An operator that names a column in its `reads` takes care of what that column says."""
    left = {name: reason for name, reason in row.refusals.items() if name not in reads and f"meta.{name}" not in reads}
    return row._replace(refusals=left)


def check_refusals(row: Row, loss: str) -> None:
    """Raises for those that still hold. `loss` is the source's option."""

    def holds(subject: str) -> bool:
        if subject == RENDERED_CHAT:
            return loss != "all" and "text" in row.fields
        return not is_about_text(subject) or subject in spelled(row.fields)

    if reasons := [reason for subject, reason in row.refusals.items() if holds(subject)]:
        raise ValueError(". Also, ".join(dict.fromkeys(reasons)))
