"""A snapshot of a run, stored as an .npz archive of arrays and one JSON document."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from jaxtyping import PyTree

from rpgrad.estimate import Estimate, Measure
from rpgrad.learners.base import Phase
from rpgrad.runs.storage.migrations import FORMAT, migrate_checkpoint
from rpgrad.runs.storage.policy import pack_policy
from rpgrad.runs.storage.trees import PackedTree, pack_tree
from rpgrad.training.run import COUNTER_FIELDS, ESTIMATE_FIELDS, Run


class Checkpoint(NamedTuple):
    """`progress` holds the counters and estimates of a `Run` by field name. Only `resume` unpacks `state`."""

    progress: dict[str, Any]
    policy: PackedTree
    state: PackedTree

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the archive at `path` and migrate it to `FORMAT`."""
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)  # reading a member verifies its CRC
        data = migrate_checkpoint(json.loads(arrays.pop("json").tobytes()))
        progress = {name: data["counts"][name] for name in COUNTER_FIELDS}
        progress |= {name: _deserialize_optional_estimate(data["estimates"].get(name)) for name in ESTIMATE_FIELDS}
        progress["phases"] = tuple(Phase(*fields) for fields in data["phases"])
        return cls(progress, PackedTree(data["policy"], arrays), PackedTree(data["state"], arrays))


def write_checkpoint(file: BinaryIO, run: Run, state: PyTree) -> None:
    packed_policy, packed_state = pack_policy(run.policy), pack_tree(state, "state")
    data = {
        "format": FORMAT,
        "counts": {name: getattr(run, name) for name in COUNTER_FIELDS},
        "estimates": {name: _serialize_estimate(getattr(run, name)) for name in ESTIMATE_FIELDS},
        "phases": run.phases,
        "policy": packed_policy.data,
        "state": packed_state.data,
    }
    json_bytes = np.frombuffer(json.dumps(data, default=np.generic.item).encode(), np.uint8)
    np.savez(file, allow_pickle=False, json=json_bytes, **packed_policy.arrays, **packed_state.arrays)


def _serialize_estimate(estimate: Estimate | None) -> dict[str, Any] | None:
    if estimate is None:
        return None
    measures = {
        name: [
            _serialize_estimate(measure.discounted),
            _serialize_estimate(measure.average),
            measure.warm_up,
            measure.average_missing,
            measure.discounted_missing,
        ]
        for name, measure in estimate.measures.items()
    }
    return {
        **estimate.to_json(),
        "steps": estimate.steps,
        "measures": measures,
        "failure_rate": _serialize_estimate(estimate.failure_rate),
    }


def _deserialize_estimate(data: Mapping[str, Any]) -> Estimate:
    measures = {
        name: Measure(
            _deserialize_optional_estimate(discounted), _deserialize_optional_estimate(average), *other_fields
        )
        for name, (discounted, average, *other_fields) in data["measures"].items()
    }
    mean, stderr, low, high = (float(data[name]) for name in ("mean", "stderr", "low", "high"))
    failure_rate = _deserialize_optional_estimate(data.get("failure_rate"))
    return Estimate(mean, stderr, low, high, int(data["steps"]), measures, failure_rate)


def _deserialize_optional_estimate(data: Mapping[str, Any] | None) -> Estimate | None:
    return None if data is None else _deserialize_estimate(data)
