"""Installs programs from conda-forge, and skips the test where that fails."""

import os

import pytest

from aliquot.model.errors import AliquotError
from aliquot.sandbox.programs import install


def installed(installer, *arguments):
    """Under CI nothing is skipped."""
    try:
        return installer(*arguments)
    except AliquotError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


def helm_program():
    return installed(install, "helm", "Helm", ["kubernetes-helm >=3.14"]) / "helm"
