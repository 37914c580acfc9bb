"""Messages for a name that was mistyped or guessed."""

from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher

FOR_ENV_ARGUMENTS = (
    'To give an environment arguments, use --env-kwargs size=8, or env_kwargs={"size": 8}.'
)
_FEW = 8
_MAX_LISTED = 32
_LEAST_SIMILARITY = 0.8


def nearest_name(name: str, known: Iterable[str]) -> str | None:
    """The one that `name` is a slip for, if any. A name that only shares a word is no help."""
    similarity = {each: SequenceMatcher(None, name, each).ratio() for each in known}
    close = (
        each
        for each in similarity
        if similarity[each] >= _LEAST_SIMILARITY
        or sorted(each) == sorted(name)  # swapped letters or words
        or (len(each) == len(name) > 2 and sum(map(str.__ne__, each, name)) == 1)
        or (len(name) > 3 and each.startswith(name))
    )
    return max(close, key=lambda each: (similarity[each], each), default=None)


def unknown_name(
    kind: str, name: str, known: Iterable[str], *, aliases: Mapping[str, str] | None = None
) -> str:
    """Say that `name` is no `kind`, and offer the nearest of the `known` names.

    `aliases` maps other words for a thing to its known name.
    """
    names = sorted(known)
    name = name[:200]
    meanings = {alias: meant for alias, meant in (aliases or {}).items() if meant in names}
    meanings.update({candidate.casefold(): candidate for candidate in names})
    nearest = nearest_name(name.casefold(), meanings)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {meanings[nearest]!r}?"
    if names and (len(names) <= _FEW or not nearest):
        more = ", ..." if len(names) > _MAX_LISTED else "."
        message += f" Choose from: {', '.join(names[:_MAX_LISTED])}{more}"
    return message
