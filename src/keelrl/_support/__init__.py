"""Small helpers that every package may use. They need only the standard library."""

from keelrl._support._checks import fraction, whole_number
from keelrl._support._extras import missing, require
from keelrl._support._memory import collect_garbage_less, gigabytes, memory_limit, usable_cores
from keelrl._support._names import FOR_ENV_ARGUMENTS, nearest_name, unknown_name
from keelrl._support._origins import absolute_source, is_ours, located, source_of
from keelrl._support._schedules import Schedule, checked_schedule, factor_at
from keelrl._support._settings import (
    Setting,
    Settings,
    capability,
    fixed,
    require_storable,
    setting,
    settings_of,
)
from keelrl._support._shell import Shell, command_line, install_command
from keelrl._support._signals import STOP_SIGNALS
from keelrl._support._streams import Tolerant, say
from keelrl._support._text import counted, decode_text, listed, printable, score_text, shortened
from keelrl._support._user_files import (
    UnknownSourceError,
    import_module,
    is_file_source,
    load_object,
    run_file,
    running,
    split_source,
    unknown_name_in,
    was_run_from_file,
)
from keelrl._support._variables import variables_set
