"""Each family's declaration agrees with the code that it describes."""

import subprocess
import sys
from dataclasses import fields
from inspect import signature

import pytest

from h3gen.pipelines import Request, load
from h3gen.pipelines.h3.synthetic import SYNTHETIC_MODELS
from h3gen.pipelines.ltx2.synthetic import SYNTHETIC_NAME
from h3gen.pipelines.models.registry import FAMILY_NAMES, families, family_named


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_a_family_declares_only_what_exists(name):
    spec = family_named(name)
    family = spec.pipeline()
    assert {spec.name, spec.layout.family, family.name, *(role.family for role in spec.roles)} == {name}
    assert spec.own_options <= {field.name for field in fields(Request)} | set(signature(load).parameters)
    assert {role.component for role in spec.roles} <= spec.layout.shared.keys()
    for other in families():
        if other is not spec:
            assert not spec.own_options & other.own_options
            assert family.decoders.specs.keys() - other.pipeline().decoders.specs.keys() <= spec.own_decoders


def test_every_built_in_model_is_declared():
    assert {name for spec in families() for name in spec.built_in} == {"demo", *SYNTHETIC_MODELS, SYNTHETIC_NAME}


def test_the_families_are_listed_without_torch():
    code = "import sys; from h3gen.pipelines.models.registry import families; families(); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
