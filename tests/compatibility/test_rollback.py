"""What is stored for a resized pod with a ceiling reads, under the first release's formats, as the plain grant.

The files in v1/ stand for those formats, whose readers ignore later fields and whatever follows a file's end.
"""

import json
import shutil

import pytest
from msgspec import structs

from aliquot.agent.containers.policy_file import Loan, write_limit, write_loan, write_pace
from aliquot.agent.containers.store import AnsweredResize, Store
from aliquot.agent.containers.usage_file import read_waits
from aliquot.manifests.dialects import native
from aliquot.manifests.dialects.resize_annotations import Order, rewrite_grants
from aliquot.model.cards import Grant, Share
from aliquot.model.resize import Size
from tests.compatibility.test_stored import V1, annotation

POD = V1 / "agent/pods/uid-chat"


def as_released(value, sample):
    """Keep the fields that the sample has. Each must still be there."""
    if isinstance(sample, dict):
        return {key: as_released(value[key], each) for key, each in sample.items()}
    return list(map(as_released, value, sample)) if isinstance(sample, list) and len(value) == len(sample) else value


@pytest.mark.parametrize("is_done", [False, True])
def test_a_grant(is_done):
    sample, sizes = json.loads(annotation("chat", native.GRANTS)), {"GPU-a": Size(40500, 30)}
    text = native.write_grants({"main": (Grant("GPU-a", 1000, 10, ceiling_mib=81000),)}, "vision")
    text = rewrite_grants(text, "main", sizes, None if is_done else Order("a", "1", "main", sizes))
    assert as_released(json.loads(text), sample) == sample


def test_the_agents_record(tmp_path):
    shutil.copytree(V1 / "agent", tmp_path, dirs_exist_ok=True)
    store, sample = Store(tmp_path), json.loads((POD / "admitted.json").read_text())
    grant = store.admitted_grants()["uid-chat"]
    uses = tuple(structs.replace(use, ceiling_mib=9000) for use in grant.card_uses)
    store.record("new", grant._replace(card_uses=uses, resize=AnsweredResize("1"), sliced=frozenset({"main"})))
    written = json.loads((tmp_path / "pods/new/admitted.json").read_text())
    assert as_released(written, sample) == sample | {"library": ""}  # that agent then mounts its own shim


def test_the_files_of_a_container_that_borrows(tmp_path):
    (tmp_path / "pods/new").mkdir(parents=True)
    store, (use,) = Store(tmp_path), Store(V1 / "agent").admitted_grants()["uid-chat"].of("main")
    files, before = store.files("new", "main"), structs.replace(use, share=Share(100), ceiling_mib=9000)
    store.write_files(files, [before], (), report_only=False, starting=True)
    write_pace(files.policy, 0, 2500)
    write_limit(files.policy, 0, use.share.memory_mib << 20)
    write_loan(files.policy, 0, 1, Loan(ceiling=9000 << 20, limit=5000 << 20))
    assert files.policy.read_bytes().startswith((POD / "main/policy").read_bytes())
    usage, sample = files.usage.read_bytes(), (POD / "main/usage").read_bytes()
    assert read_waits(files.usage, 1)
    assert usage.startswith(sample[:16].ljust(len(sample), b"\0"))  # the header, with nothing counted yet
