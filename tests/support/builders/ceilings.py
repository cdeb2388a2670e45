"""Builders for pods with a ceiling."""

import json

from tests.support.builders.objects import CEILING, GRANTS, with_meta


def elastic(built, ceiling="card"):
    return with_meta(built, annotations=built["metadata"]["annotations"] | {CEILING: str(ceiling)})


def granted_ceiling(built, mib):
    """A running pod that asked for this ceiling, and has it in its grant."""
    record = json.loads(built["metadata"]["annotations"][GRANTS])
    record["containers"]["main"][0]["ceiling_mib"] = mib
    return elastic(with_meta(built, annotations=built["metadata"]["annotations"] | {GRANTS: json.dumps(record)}), mib)


def ceilings(result, name, container="main"):
    """The ceiling on each card in a plan, or None."""
    return [grant.get("ceiling_mib") for grant in result.placed[name]["containers"][container]]
