import os

import pytest

from aliquot.model.errors import AliquotError


def installed(installer, *arguments):
    """Under CI nothing is skipped."""
    try:
        return installer(*arguments)
    except AliquotError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))
