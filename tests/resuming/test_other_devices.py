"""The random streams of devices that a plug-in adds to torch. Their generators here are the CPU's kind."""

PLUG_IN = """
    import logging, types, torch, tensorkeep

    logging.basicConfig()
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    npu = types.ModuleType("npu")
    npu.is_available, npu.device_count = lambda: True, lambda: 2
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    ckpt = tensorkeep.Checkpointer("store", "run", state={"w": torch.ones(1)})
"""


def test_streams_are_restored_or_else_named_once(python):
    done = python(
        PLUG_IN,
        """
        ckpt.save(1)
        ckpt.save(2)
        npu.get_rng_state = lambda device: generators[device].get_state()
        npu.set_rng_state = lambda state, device: generators[device].set_state(state)
        ckpt.save(3)
        drawn = [torch.rand(1, generator=one) for one in generators]
        ckpt.restore()
        assert [torch.rand(1, generator=one) for one in generators] == drawn
        """,
    )
    assert done.stderr.count("random streams of npu devices are not saved") == 1
