"""The kernels that `patch` would build for a model of which there is only the config."""

import copy
import importlib
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ..kernels.template import Need
from ..once import no_fork
from ..patching.plan import generators, plans_for

log = logging.getLogger("jit_kernel")


def _empty_model(config: Mapping[str, Any]) -> torch.nn.Module:
    """Only the libraries' own classes are used, never code that a config points to."""
    if "_class_name" in config:
        return getattr(importlib.import_module("diffusers"), config["_class_name"]).from_config(dict(config))
    library = importlib.import_module("transformers")
    parsed = library.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
    named = (getattr(library, name, None) for name in config.get("architectures") or ())
    by_task = (library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_MAPPING)
    kind = next(filter(None, named), None) or next(each[type(parsed)] for each in by_task if type(parsed) in each)
    return kind(parsed)


def kernels_for(config: Mapping[str, Any], dtypes: list[torch.dtype]) -> list[Need] | None:
    """Returns None if the model's library is not installed, or cannot build it."""
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = _empty_model(config).eval()
    except Exception as error:
        log.info("patch's kernels are guessed, since the model cannot be built here: %r", error)
        return None
    kernels: list[Need] = []
    for dtype in dtypes:
        kernels += [need for plan in plans_for(torch.nn.Module.to(model, dtype), on_gpu=True) for need in plan.kernels]
        for each in generators(model):
            with no_fork:
                from ..generate import generate

            kernels += generate.kernels_for(each)
    return kernels
