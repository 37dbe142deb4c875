"""The cluster file that most tests of commands, the client and the page use."""

from controlplane.config import load_cluster_document, merge

CPUS = 4


def cluster_document(**changes):
    c4 = {"resources": {"CPU": CPUS}, "max_workers": 5, "hourly_cost": 0.25, "node_config": {}}
    document = {
        "cluster_name": "research",
        # A name that only a bridge would dial, and these tests run none.
        "ray_address": "127.0.0.1:1",
        "provider": {"type": "process"},
        "head_node_type": "head",
        "available_node_types": {"head": {"resources": {"CPU": 0}, "node_config": {}}, "c4": c4},
    }
    return merge(document, changes)


def cluster_config(**changes):
    return load_cluster_document(cluster_document(**changes), "test")
