from aliquot.agent.device_plugin.plugin import device_health


def test_a_fault_costs_ids_that_no_container_holds():
    assert device_health({"share-3", "GPU-0-7"}, total=4, healthy=2) == {
        "GPU-0-7": True,
        "share-3": True,
        "share-0": False,
        "share-1": False,
    }
