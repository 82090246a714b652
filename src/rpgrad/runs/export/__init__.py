"""Export a policy for ONNX Runtime, and metrics for TensorBoard."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rpgrad.errors import InputError, import_extra
from rpgrad.learners.base import Metrics
from rpgrad.policies.agent import Agent, resolve_action_mode
from rpgrad.runs.storage.directory import StoredRun, parse_path, write_output_file
from rpgrad.training.run import Run
from rpgrad.type_aliases import StrPath

_EVENT_FILE = "events.out.tfevents.rpgrad"  # a fixed name, so that a second export replaces the first


def export(
    run: Run | Agent | StrPath,
    onnx: StrPath | None = None,
    tensorboard: StrPath | None = None,
    deterministic: bool | None = None,
) -> None:
    """Write a run's policy as an ONNX model, its metrics as a TensorBoard event file, or both.

    Args:
        run: a run or a run directory. For `onnx` alone it may also be a policy.
        onnx: the output file for a model that maps a batch of raw observations to actions.
        tensorboard: the output directory for an event file with the run's metrics by step count.
        deterministic: overrides the policy's action mode. A model that samples takes its noise as an input.
    """
    if onnx is None and tensorboard is None:
        raise InputError("Say what to export: set onnx (--onnx FILE), tensorboard (--tensorboard DIR) or both.")
    source = run if isinstance(run, Run | Agent) else StoredRun.read(run)
    if isinstance(source, Agent) and tensorboard is not None:
        raise InputError("tensorboard needs metrics, but run is a policy. Pass a Run or a run directory.")
    if onnx is not None:
        _write_onnx_model(source, onnx, deterministic)
    if tensorboard is not None and not isinstance(source, Agent):
        history = source.read_history() if isinstance(source, StoredRun) else source.history
        _write_event_file(history, parse_path(tensorboard))


def _write_onnx_model(source: Run | Agent | StoredRun, output_path: StrPath, deterministic: bool | None) -> None:
    import_extra("onnx", "onnx")
    from rpgrad.runs.export.model import build_onnx_model, make_custom_module_error

    if isinstance(source, StoredRun):
        if "own" in source.checkpoint.policy.data:
            raise make_custom_module_error(source.checkpoint.policy.data["own"])
        policy = source.to_run(source.load_policy()).policy
    else:
        policy = source.policy if isinstance(source, Run) else source
    policy = replace(policy, deterministic=resolve_action_mode(policy, deterministic))
    write_output_file(parse_path(output_path), build_onnx_model(policy).SerializeToString())


def _write_event_file(history: list[Metrics], output_directory: Path) -> None:
    import_extra("tensorboardX", "tensorboard")
    from tensorboardX import SummaryWriter

    with TemporaryDirectory() as temporary_directory:
        with SummaryWriter(temporary_directory) as writer:
            for metrics in history:
                for name in metrics.keys() - {"steps"}:
                    writer.add_scalar(name, metrics[name], int(metrics["steps"]))
        (event_path,) = Path(temporary_directory).iterdir()
        write_output_file(output_directory / _EVENT_FILE, event_path.read_bytes())
