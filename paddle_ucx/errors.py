"""The errors that the package raises."""

from collections.abc import Sequence


class UcxError(Exception):
    """The base of every error of this package."""


class PaddleMissingError(UcxError, ImportError):
    """A feature needs Paddle, and Paddle is not installed or is too old for it."""


class ExplainedError(UcxError):
    """An error in three parts: the file, key or argument at fault, the cause and the remedy."""

    def __init__(self, subject: object, cause: str, remedy: str) -> None:
        self.subject = str(subject)
        self.cause = cause
        self.remedy = remedy
        super().__init__(self.subject, cause, remedy)

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}. {self.remedy}."


class CheckpointError(ExplainedError):
    """A checkpoint cannot be saved or loaded as asked."""


class UnavailableError(CheckpointError):
    """A checkpoint cannot be read, but may be intact: it is absent, not permitted or in another format."""


class UnmergeableError(UnavailableError):
    """Each rank wrote its own shard of the same tensors, and the files don't say how the shards join."""


class UnknownSplitError(UnavailableError):
    """The model shards a tensor by a function that only its library's loader can run."""


class RankLostError(CheckpointError):
    """A rank has died or timed out during a collective call. Other ranks may still be writing."""


class OptimizerGoneError(CheckpointError):
    """A checkpoint has no optimizer state, perhaps since it was deleted to save space."""

    @classmethod
    def of(cls, folder: object, cause: str) -> "OptimizerGoneError":
        return cls(
            folder,
            cause,
            "Use an earlier checkpoint, or start from this one's weights: in a trainer set "
            "ignore_load_lr_and_optim=True, and in your own loop resume without an optimizer",
        )


class ModelOnlyError(CheckpointError):
    """A folder holds a model, and no training state to resume from."""


class RngError(ExplainedError):
    """Random state cannot be saved or restored exactly."""


class RngUnavailableError(RngError, UnavailableError):
    """An RNG file cannot be read now, or by this release. That is no reason to reseed."""


class JobChangedError(RngError):
    """The state is intact, but the job has other ranks or another kind of device now."""


class DataChangedError(RngError, CheckpointError):
    """The data does not lead to the saved position: its length, its order or its samples are others."""


class PipelineError(ExplainedError):
    """A pipeline cannot be set up as asked, or has lost a rank."""


class TrainerError(ExplainedError):
    """A trainer cannot be attached to."""


def some_of(names: Sequence[str], shown: int = 5) -> str:
    """List names in a message without letting thousands of them bury it."""
    listed = ", ".join(map(repr, names[:shown]))
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"
