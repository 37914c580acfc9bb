"""Reads the examples out of the README and the docs."""

import re

from processes import ROOT


def code_blocks(page, language="python"):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)
