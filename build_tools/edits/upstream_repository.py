"""For upstream: the edits to its tests, qa scripts and docs, which its wheel does not have."""

from ..editing import Edit

FSDP2_TESTS = "tests/pytorch/distributed/fsdp2_tests/run_fsdp2_fused_adam.py"
_PYTEST = "python3 -m pytest --tb=auto --junitxml=$XML_LOG_DIR/pytest_{0}.xml"
_RUN = _PYTEST + ' $TE_PATH/tests/pytorch/{1} || test_fail "{1}"'

EDITS = [
    Edit(
        why="run the checkpoint tests",
        commit="native-dict",
        file="qa/L0_pytorch_unittest/test.sh",
        mentions="pytest_test_checkpoint.xml",
        action="after",
        text=_RUN.format("checkpointing", "checkpointing"),
        hashes=None,
    ),
    Edit(
        why="run the checkpoint tests that need a GPU",
        commit="frameworks",
        file="qa/L0_pytorch_unittest/test.sh",
        mentions="pytest_test_checkpoint.xml",
        action="after",
        text=_RUN.format("checkpointing_gpu", "checkpointing_gpu"),
        hashes=None,
    ),
    Edit(
        why="run the resume tests",
        commit="native-dict",
        file="qa/L1_pytorch_distributed_unittest/test.sh",
        mentions="pytest_test_torch_fsdp2.xml",
        action="after",
        text=_RUN.format("dcp_resume", "distributed/dcp_resume"),
        hashes=None,
    ),
    Edit(
        why="list the checkpointing page",
        commit="native-dict",
        file="docs/index.rst",
        mentions="features/other_optimizations/index.rst",
        action="after",
        text="features/checkpointing.rst",
        hashes=None,
    ),
    Edit(
        why="ask for tensors in the safetensors export test",
        commit="forms",
        file=FSDP2_TESTS,
        scope="test_safetensors_fp32_export",
        action="before",
        text='@te.extra_state_format("tensor")',
        hashes=("acd84dc2f25b",),
    ),
    Edit(
        why="keep the FP8 state in the parity test, and compare exactly",
        commit="fp8-weights",
        file=FSDP2_TESTS,
        scope="test_dcp_output_parity",
        mentions="load_state_dict",
        action="replace",
        text="""
            batch = torch.randn(SEQ_LEN, BATCH_PER_RANK, HIDDEN_SIZE, device=device).bfloat16()

            def forward(net):
                with te.autocast(recipe=recipe):
                    return net(batch)

            def train(net, adam, steps):
                outputs = []
                for _ in range(steps):
                    adam.zero_grad()
                    outputs.append(forward(net))
                    F.mse_loss(outputs[-1], batch.roll(1, 0)).backward()
                    adam.step()
                return outputs

            def trained(steps):
                # Otherwise each model's autocast exits would update the other's scales.
                te.quantization.FP8GlobalStateManager.reset()
                net = _shard_model(_build_model(fp8_init=True, recipe=recipe), world_size)
                adam = te.optimizers.FusedAdam(net.parameters(), master_weights=True)
                train(net, adam, steps)
                return net, adam

            # An amax history first shows in the output of the second step.
            later_steps = 2 if recipe.delayed() else 1
            try:
                net, adam = trained(NUM_STEPS)
                expected = [torch.no_grad()(forward)(net)]
                saved = {"model": net.state_dict(), "optimizer": adam.state_dict()}
                options = {"checkpoint_id": checkpoint_dir, "planner": te.TESavePlanner()}
                if async_save:
                    dcp.async_save(saved, **options).result()
                else:
                    dcp.save(saved, **options)
                expected += train(net, adam, later_steps)

                net, adam = trained(1)
                loaded = {"model": net.state_dict(), "optimizer": adam.state_dict()}
                dcp.load(loaded, checkpoint_id=checkpoint_dir, planner=te.TELoadPlanner())
                net.load_state_dict(loaded["model"])
                adam.load_state_dict(loaded["optimizer"])
                actual = [torch.no_grad()(forward)(net), *train(net, adam, later_steps)]
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            finally:
                dist.barrier()
                if dist.get_rank() == 0:
                    shutil.rmtree(checkpoint_dir, ignore_errors=True)
        """,
        hashes=("9fb783ca60b7",),
    ),
]
