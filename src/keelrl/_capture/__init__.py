"""Records a torch function once, and replays it as machine code. It knows nothing of RL.

    _function      finds the recording for a call; _structure, _reach and _guard decide if it fits
    _recording     runs the function under _recorder, which writes a _trace, and then undoes it;
                   _buffers follows its storages, and _operators knows torch's special cases
    _lowering      turns each operator into _nodes, by its rule in _rules, after _product_sums has
                   joined the products that are only added up
    _fusion        joins nodes, _tiling cuts up a large batch, and _memory places their buffers
    _instructions  picks _kernels for each node, and _blocks runs them; _program ties these together
    _linking       joins programs and Numba's functions into loops that need no Python
    _cuda          replays a trace as a CUDA graph instead

Only the modules that an eager call needs are imported here, since the rest need Numba.
"""

from keelrl._capture._context import is_recording, noise_like, refuse
from keelrl._capture._function import (
    Captured,
    capture,
    forget_recordings_of,
    preparing,
    seconds_preparing,
)
from keelrl._capture._linking import link, sequence
from keelrl._capture._noise import DeviceRng, load_rng_state, rng_state
from keelrl._capture._refusal import line_of
from keelrl._capture._replay import Replay

MODES = "auto", "always", "never"

__all__ = [
    "MODES",
    "Captured",
    "DeviceRng",
    "Replay",
    "capture",
    "forget_recordings_of",
    "is_recording",
    "line_of",
    "link",
    "load_rng_state",
    "noise_like",
    "preparing",
    "refuse",
    "rng_state",
    "seconds_preparing",
    "sequence",
]
