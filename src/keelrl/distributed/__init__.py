"""Collecting on a Ray cluster, which `train` does when given `ray`. Nothing else imports Ray."""

from keelrl.distributed._cluster import connected
from keelrl.distributed._collector import RayAgentCollector, RayCollector
from keelrl.distributed._pool import ActorPool
