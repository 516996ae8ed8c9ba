"""`transformers` loads distilgpt2 with a `device_map`, and every weight is read back."""

import functools
import gc
import os

import rig
import torch
from rig import MIB, expect, expect_between, program


@functools.cache
def loader():
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # The package imports a model when it is first named.
    assert transformers.GPT2LMHeadModel
    load = transformers.AutoModelForCausalLM.from_pretrained
    return functools.partial(load, rig.model, use_kernels=False)


def check(model, devices):
    import safetensors

    weights = dict(model.named_parameters())
    with safetensors.safe_open(f"{rig.model}/model.safetensors", "pt") as file:
        right = sum(it.cpu().equal(file.get_tensor(name)) for name, it in weights.items())
    expect("weights that equal the file's", (right, len(weights)), (76, 76))
    expect("their devices", sorted({it.device.index for it in weights.values()}), devices)
    gc.collect()
    size = sum(it.nbytes for it in weights.values())
    allocated = sum(map(torch.cuda.memory_allocated, devices))
    expect_between("allocated", allocated, size, size + 32 * MIB)


@program(prepare=loader)
def a_model_loads_on_one_device_again_and_again():
    for device_map in "cuda", {"": 0}, "sequential", "cuda:0":
        check(loader()(device_map=device_map), [0])
        gc.collect()


@program(prepare=loader, devices=[2])
def a_model_loads_on_two_devices():
    layers = {f"transformer.h.{it}": it // 3 for it in range(6)}
    rest = {"transformer": 0, "lm_head": 0}
    check(loader()(device_map=rest | layers), [0, 1])
    check(model := loader()(device_map="auto", max_memory={0: "280MiB", 1: "1GiB"}), [0, 1])
    rig.note("its map", model.hf_device_map)


@program(prepare=loader, devices=[2])
def a_loaded_model_moves():
    check(loader()(device_map="cuda:0").to("cuda:1"), [1])
