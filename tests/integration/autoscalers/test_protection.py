from tests.support.programs.cloud import InstanceType, deployment


def test_a_node_whose_card_is_in_use_stays_and_an_empty_one_goes(autoscaler, cloud):
    autoscaler.prepare(cloud, InstanceType("gpu-1", 1))
    autoscaler.start(cloud)
    cloud.start_scheduler()
    cloud.create(deployment("first", 6, gpu=1))
    cloud.until(lambda: len(cloud.running()) == 6)
    cloud.stop(autoscaler.child)
    cloud.scale("first", 0)
    cloud.until(lambda: not cloud.pods())

    fraction = {"gpu-fraction": "0.6"}
    cloud.create(deployment("whole", 2, gpu=1), deployment("slice", 1, gpu=1, mem=60000))
    cloud.create(deployment("fraction", 2, annotations=fraction))
    busy = cloud.until(lambda: len(running := cloud.running()) == 5 and running)
    assert (len(set(busy.values())), len(cloud.nodes())) == (5, 6)
    autoscaler.start(cloud)
    cloud.until(lambda: cloud.nodes().keys() == set(busy.values()))
    cloud.throughout(
        lambda: (cloud.running(), cloud.nodes().keys()) == (busy, set(busy.values())), autoscaler.settle_seconds
    )
