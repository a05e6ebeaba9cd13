"""Models that meant one replica's samples on 2.6, and would mean those of all today."""

import pytest
from old_models import Mlp, mlp_engine, points
from paddle import nn

from legacy_migration import MigrationError

for between, message in (nn.BatchNorm1D(12), "BatchNorm"), (lambda x: x - x.mean(0), "reduces over samples"):
    with pytest.raises(MigrationError, match=message):
        mlp_engine(Mlp(between)).fit(points(8), batch_size=4, verbose=0)
