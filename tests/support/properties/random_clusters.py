"""Seeded random clusters and pods that use every placement rule, for comparing with kube-scheduler."""

import random

from tests.support.builders.claims import label_in
from tests.support.builders.objects import bare_node, container, pod
from tests.support.builders.rules import (
    REQUIRED,
    ZONE,
    attach_limit,
    attachment,
    bound,
    capacity,
    csi_driver,
    listening,
    local_class,
    mounting,
    storage_class,
    term,
    volume,
    volume_claim,
)

OTHER = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other", "labels": {"team": "ml"}}}


class RandomCluster:
    def __init__(self, seed):
        self.name = name = f"k{seed}"
        self.chance = chance = random.Random(seed)
        self.driver = f"{name}.example.com"
        self.nodes = [f"{name}-n{at}" for at in range(chance.randint(2, 4))]
        self.objects = [self._node(each) for each in self.nodes]
        self.volumes, self.claims, self.statuses = [], [], {}
        if chance.random() < 0.45:
            self._add_storage()
        self.running = [self._running(f"{name}-r{at}") for at in range(chance.randint(1, 5))]

    def next_pod(self, number):
        chance, built = self.chance, self._pod(f"{self.name}-p{number}")
        spec = built["spec"] | {"nodeSelector": {"case": self.name}}
        if chance.random() < 0.25:
            spec["affinity"]["podAffinity"] = {REQUIRED: [self._term() for _ in range(chance.choice([1, 1, 2]))]}
        if chance.random() < 0.15:
            spec["affinity"]["nodeAffinity"] = {REQUIRED: label_in(f"{self.name}/zone", *chance.sample("xyz", 2))}
        if chance.random() < 0.35:
            keys = chance.sample(["zone", "host"], chance.choice([1, 1, 2]))
            spec["topologySpreadConstraints"] = [self._spread(key) for key in keys]
        if chance.random() < 0.4:
            spec["tolerations"] = [{"key": "k", "operator": "Exists"}]
        if self.claims:
            spec |= mounting(*chance.sample(self.claims, chance.choice([1, 1, 2])))
        return built | {"spec": spec}

    def pinned(self, built, on):
        """By a resource, since a selector would also change which nodes a spread counts."""
        pin = container("pin", **{f"example.com/pin-{self.nodes.index(on)}": 1})
        return built | {"spec": built["spec"] | {"containers": [*built["spec"]["containers"], pin]}}

    def _node(self, name):
        chance, labels = self.chance, {"case": self.name, f"{self.name}/host": name}
        if chance.random() < 0.9:
            zone = chance.choice("xyz")
            labels |= {f"{self.name}/zone": zone, ZONE: f"{self.name}-{zone}"}
        taints = [{"key": "k", "effect": chance.choice(["NoSchedule", "PreferNoSchedule"])}] * (chance.random() < 0.2)
        room = {"cpu": chance.choice([4, 8]), f"example.com/pin-{self.nodes.index(name)}": 99}
        return bare_node(name, labels=labels, room=room, taints=taints)

    def _zone(self):
        return f"{self.name}-{self.chance.choice('xyz')}"

    def _add_storage(self):
        chance, name, driver = self.chance, self.name, self.driver
        local, made = f"{name}-local", f"{name}-made"
        self.objects += [
            local_class(local),
            storage_class(made, driver, zones={self._zone() for _ in range(chance.choice([0, 2]))}),
        ]
        if chance.random() < 0.5:
            rooms = (
                capacity(f"{name}-{zone}", f"{name}-{zone}", chance.choice(["5Gi", "50Gi"]), made) for zone in "xy"
            )
            self.objects += [csi_driver(driver), *rooms]
        self.objects += [
            attach_limit(each, chance.randint(1, 2), driver) for each in self.nodes if chance.random() < 0.6
        ]
        for at in range(chance.randint(1, 4)):
            size, on = chance.choice(["5Gi", "20Gi"]), chance.choice(self.nodes)
            self.volumes.append(volume(f"{name}-v{at}", size, on=on, of=local, driver="local.example.com"))
        for each in (f"{name}-c{at}" for at in range(5)):
            self.claims.append(each)
            if (kind := chance.choice([local, made, "", ""])) != "":
                self.volumes.append(volume_claim(each, chance.choice(["1Gi", "10Gi"]), of=kind))
                continue
            where = chance.choice([{}, {}, {"on": chance.choice(self.nodes)}, {"labels": {ZONE: self._zone()}}])
            self.volumes += bound(
                each, modes=[chance.choice(["ReadWriteOnce", "ReadWriteOncePod"])], driver=driver, of="", **where
            )
            if chance.random() < 0.15:
                self.objects.append(attachment(each, chance.choice(self.nodes), driver))

    def _term(self):
        chance = self.chance
        fields = chance.choice(
            [
                *[{}] * 4,
                {"namespaces": ["other"]},
                {"namespaceSelector": {}},
                {"namespaces": ["default"], "namespaceSelector": {"matchLabels": {"team": "ml"}}},
                {"matchLabelKeys": ["version"]},
                {"mismatchLabelKeys": ["version"]},
            ]
        )
        return term(f"{self.name}-{chance.choice('ab')}", f"{self.name}/{chance.choice(['zone', 'host'])}", **fields)

    def _spread(self, key):
        chance = self.chance
        options = {
            "minDomains": 3,
            "nodeAffinityPolicy": "Ignore",
            "nodeTaintsPolicy": "Honor",
            "matchLabelKeys": ["version"],
        }
        fields = {name: value for name, value in options.items() if chance.random() < 0.3}
        fields |= {"maxSkew": chance.choice([1, 1, 2]), "whenUnsatisfiable": "DoNotSchedule"}
        return term(f"{self.name}-{chance.choice('ab')}", f"{self.name}/{key}", **fields)

    def _pod(self, name, **rest):
        chance = self.chance
        labels = {"app": f"{self.name}-{chance.choice('ab')}", "version": chance.choice("12")}
        spec = {"affinity": {"podAntiAffinity": {REQUIRED: [self._term()]}} if chance.random() < 0.25 else {}}
        if chance.random() < 0.1:
            spec["resources"] = {"requests": {"cpu": "5"}}
        init = [
            container(f"i{at}", cpu=chance.randint(1, 2), sidecar=chance.random() < 0.5)
            for at in range(chance.choice([0, 0, 0, 1, 2]))
        ]
        built = pod(name, cpu=chance.choice(["100m", "500m", "1"]), init=init, labels=labels, spec=spec, **rest)
        if chance.random() < 0.3:
            built = listening(
                built, 80, **chance.choice([{}, {}, {"protocol": "UDP"}, {"hostIP": f"192.0.2.{chance.randint(1, 2)}"}])
            )
        return built

    def _running(self, name):
        chance = self.chance
        namespace = chance.choice(["default", "default", "default", "other"])
        built = self._pod(name, on=chance.choice(self.nodes), namespace=namespace)
        if namespace == "default" and chance.random() < 0.15:
            actual = {"name": "main", "image": "app", "resources": {"requests": {"cpu": "3"}}}
            self.statuses[name] = {"containerStatuses": [actual]}
        if namespace == "default" and self.claims and chance.random() < 0.4:
            built["spec"] |= mounting(chance.choice(self.claims))
        return built
