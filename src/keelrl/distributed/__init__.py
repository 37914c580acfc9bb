"""Collecting on a Ray cluster, and learning in several processes. Nothing else imports Ray."""

from keelrl.distributed._cluster import connected
from keelrl.distributed._collector import RayAgentCollector, RayCollector
from keelrl.distributed._learners import joined_learners, launched_rank
from keelrl.distributed._pool import ActorPool
