"""`init_from`: a new run that starts from another's policy.

source      reads a run, a policy file or a Stable-Baselines3 zip
settings    what that implies for the new run's settings
transfer    carries it over to each learner, and says how that went
actor       the part that acts; refit mends it where only one side ends in a tanh
critics     the parts that only learning needs
"""

from keelrl.training._warm_start.settings import settings_from
from keelrl.training._warm_start.transfer import start_from

__all__ = ["settings_from", "start_from"]
