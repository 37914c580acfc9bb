"""What was and was not carried over, as it will be told to the user."""

from dataclasses import dataclass, field


class MisfitError(ValueError):
    """No part of the source's actor can be used. The message gives the cause and the remedy."""


@dataclass
class Notes:
    """
    Attributes:
        fresh: The parts that start anew.
        remarks: Whole sentences.
        alarms: Sentences on how the policy now acts otherwise. They are warnings too.
    """

    carried: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)

    def note(self, part: str, is_carried: bool, why_not: str = "") -> None:
        if is_carried:
            self.carried.append(part)
        else:
            self.fresh.append(f"{part} ({why_not})" if why_not else part)

    def sentences(self) -> list[str]:
        lists = {"Carried over": self.carried, "Not carried over": self.fresh}
        told = [f"{title}: {_joined(parts)}." for title, parts in lists.items() if parts]
        return [*told, *self.remarks, *self.alarms]


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
