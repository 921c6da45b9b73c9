"""The `torch_checkpointing` package gives entries their state, with and without resharding."""

import sys

import pytest
import torch

from support.cpu_training import assert_same, fp8_warnings, live_values, on_ranks
from support.frameworks.cases import folder_of
from support.frameworks.model import RECIPE, UNREDUCED, Model, batch, shard

FOLDER = folder_of("torchtitan-0.4.0")
if FOLDER is None or torch.__version__ < (2, 11):
    reason = "needs PyTorch 2.11, and torchtitan 0.4.0 from qa/frameworks/install.sh"
    pytest.skip(reason, allow_module_level=True)


def manager():
    sys.path.append(str(FOLDER))
    from torch_checkpointing import barriers, checkpoint_writer, config, default_resharder, schema
    from torch_checkpointing.checkpoint_manager import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    writer = checkpoint_writer.CheckpointWriterConfig(
        barrier_config=barriers.DefaultStoreBarrierConfig()
    )
    return CheckpointManager.Config(
        items={"model": schema.ItemSpec(resharder=default_resharder.DefaultResharder())},
        save=config.SyncCheckpointSaverConfig(writer_config=writer),
        storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
    ).build()


@pytest.mark.parametrize("recipe, ranks", [(UNREDUCED, 2), (RECIPE, 1), (RECIPE, 4)])
def test_a_new_model_gets_the_state_on_any_number_of_ranks(recipe, ranks, tmp_path):
    def contents(model):
        weights = {name: weight.full_tensor() for name, weight in model.named_parameters()}
        return weights | live_values(model)

    def save(rank):
        model = shard(Model("cpu", control=False, recipe=recipe), "cpu")
        for step in range(3):
            model(batch(step, rank)).backward()
        manager().save(str(tmp_path / "step"), {"model": model.state_dict()})
        return contents(model)

    def load(rank):
        loader = manager()
        model = shard(Model("cpu", control=False, recipe=recipe), "cpu")
        with fp8_warnings() as warned:
            loader.load(str(tmp_path / "step"), into={"model": (state := model.state_dict())})
            model.load_state_dict(state)
        assert warned == []
        return contents(model)

    saved = on_ranks(2, save)
    loaded = on_ranks(ranks, load)
    for rank, values in enumerate(loaded):
        assert any("amax_history" in key for key in values)
        assert_same(values, saved[rank % 2])
