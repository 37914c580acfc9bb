"""Offline RL datasets: D4RL-style and Minari files, loaded so that they sample like a buffer."""

from keelrl.datasets._dataset import Dataset, load_dataset
from keelrl.datasets._errors import DatasetError
from keelrl.datasets._fingerprint import fingerprint
from keelrl.datasets._info import DatasetInfo, normalized
from keelrl.datasets._inspection import inspect_dataset
from keelrl.datasets._opening import datasets_within, locate
from keelrl.datasets._provenance import RecordedEnv, statistics_metadata
from keelrl.datasets._writer import Episode, write_minari

__all__ = ["Dataset", "DatasetError", "DatasetInfo", "load_dataset"]
