"""How a LoRA checkpoint names the published model that holds its frozen weights, and knows that model again."""

import os
import zlib
from pathlib import Path

from pydantic import BaseModel

from mpipe.hardware.meter import on_host
from mpipe.model import TensorSpec, WeightSource
from mpipe.utils.hub import Repository

_BLOCK_ELEMENTS = 2**18


class BaseReference(BaseModel, frozen=True):
    name: str
    """An absolute path, or a name on the Hugging Face hub."""
    revision: str | None = None
    """The hub's commit."""
    relative: str | None = None
    """The same path from the folder that holds the checkpoint, for when both have moved together."""
    checksums: dict[str, int]
    """The tensors that the checkpoint leaves out."""

    @staticmethod
    def to(repository: Repository, checksums: dict[str, int]) -> "BaseReference":
        pinned = repository.pinned()
        return BaseReference(name=pinned.name, revision=pinned.revision, checksums=checksums)

    def seen_from(self, checkpoints: Path) -> "BaseReference":
        relative = os.path.relpath(self.name, checkpoints.resolve()) if Path(self.name).is_absolute() else None
        return self.model_copy(update={"relative": relative})

    def places(self, checkpoint: Path) -> list[Repository]:
        """Returns where the base may be, likeliest first. The checksums decide, so another commit may do."""
        nearby = [str((checkpoint.resolve().parent / self.relative).resolve())] if self.relative else []
        recorded = Repository(self.name, revision=self.revision)
        return list(dict.fromkeys([recorded, *map(Repository, [*nearby, self.name])]))


def checksum(source: WeightSource, spec: TensorSpec) -> int:
    """Sums the values as fp32, so that neither the files' type nor their shards matter. NF4's bytes stay bytes."""
    total = 0
    with on_host():
        for span in spec.spans_to_read(range(spec.shape[0])):
            for block in source.read(spec, span).split(max(_BLOCK_ELEMENTS // spec.row_size, 1)):
                total = zlib.crc32((block if spec.packing else block.float()).contiguous().numpy().data, total)
    return total
