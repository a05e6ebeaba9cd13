"""What the hooks of one trainer share."""

from typing import NamedTuple

from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.trainer_geometry import TrainerGeometry
from paddle_ucx.state.exactness import Exactness


class Attachment(NamedTuple):
    """A trainer, the adapter of its library, and what `attach` was told to allow and of its shards."""

    trainer: Trainer
    adapter: TrainerAdapter
    exactness: Exactness
    geometry: TrainerGeometry
