"""Makes keelrl's warnings errors in every process that has this folder on PYTHONPATH.

A plain `-W error` would also fail a lane whenever one dependency deprecated what another uses.
"""

import warnings

# Its own warnings blame the caller, and those of NumPy or torch blame the line that used them.
warnings.filterwarnings("error", module=r"(keelrl|__main__)\b")
warnings.filterwarnings("error", category=RuntimeWarning)
