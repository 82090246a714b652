"""Creation of a run's manifest, and its upkeep while the run trains."""

from collections.abc import Collection, Generator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from rpgrad.errors import RunError
from rpgrad.policies.agent import Agent, unwrap_act_method
from rpgrad.policies.network import Network
from rpgrad.runs.identity import Identity, compute_ids_digest
from rpgrad.runs.session import Callback
from rpgrad.runs.storage.manifest import Manifest, get_library_versions, get_relative_path, serialize_settings
from rpgrad.runs.storage.writer import RunWriter
from rpgrad.simulators.resolve import EnvSource
from rpgrad.spaces import Spaces
from rpgrad.training.run import Run
from rpgrad.training.settings import Settings


class ManifestRecorder:
    """Writes the manifest, and excludes from its fingerprint whatever the run itself modifies, such as a counter."""

    def __init__(self, writer: RunWriter, identity: Identity) -> None:
        self._writer, self._identity = writer, identity
        self._run_directory = writer.run_directory.absolute()
        self._manifest: Manifest | None = None

    def create_manifest(
        self, source: EnvSource, spaces: Spaces, settings: Settings, actual: dict[str, Any]
    ) -> Manifest:
        """Return the manifest of a new run. `actual` is the result of `find_ignored_settings`."""
        self._identity.add_table(source)
        json_settings, object_names = serialize_settings(settings)
        return Manifest(
            env=source.name,
            reference=source.reference,
            settings=json_settings | actual,
            own=object_names,
            versions=get_library_versions(),
            spaces=spaces,
            checksum=source.checksum,
            relative_reference=source.checksum and get_relative_path(str(source.reference), self._run_directory),
            table_ids=compute_ids_digest(source),
            fingerprint=self._identity.fingerprint,
            ignored=list(actual),
        )

    def write_manifest(self, manifest: Manifest) -> None:
        """Write `manifest`. The env has been opened by then, so whatever its constructor modifies is known."""
        self._manifest = self._mark_state(manifest)
        self._writer.write_manifest(self._manifest)

    @contextmanager
    def track_state(self, callback: Callback) -> Generator[Callback]:
        """Yield `callback`, extended to look for modified values after the first update. Look again on exit."""
        is_first_update = True

        def track_first_update(run: Run) -> object:
            nonlocal is_first_update
            if is_first_update:
                is_first_update = False
                self._update_manifest()
            return callback and callback(run)

        try:
            yield track_first_update
        finally:
            with suppress(RunError):  # the run is complete without it, and an earlier exception must not be masked
                # A file that changed only later may be the env's output, or data that the user has edited.
                self._update_manifest(unknown_names=self._identity.file_names)

    def _update_manifest(self, unknown_names: Collection[str] = ()) -> None:
        if self._manifest and (manifest := self._mark_state(self._manifest, unknown_names)) != self._manifest:
            self._manifest = manifest
            self._writer.write_manifest(manifest)

    def _mark_state(self, manifest: Manifest, unknown_names: Collection[str] = ()) -> Manifest:
        if manifest.fingerprint is None:
            return manifest
        earlier, later = self._identity.fingerprint, self._identity.compute_fingerprint()
        return replace(manifest, fingerprint=manifest.fingerprint.mark_state(earlier, later, unknown_names))


def find_ignored_settings(settings: Settings, spaces: Spaces) -> dict[str, Any]:
    """Return the architecture settings that have no effect, each with the policy's actual value or None.

    `settings.start_from` must be loaded.
    """
    absent = dict.fromkeys(("hidden", "activation", "distribution"))
    policy = start_from if isinstance(start_from := unwrap_act_method(settings.start_from), Agent) else settings.policy
    if isinstance(policy, str):
        if policy in ("auto", "tabular") and spaces.is_tabular:
            return absent
        return {"hidden": [], "activation": None} if policy == "linear" else {}
    if isinstance(settings.policy, str):
        absent["policy"] = None
    if not isinstance(module := policy.module if isinstance(policy, Agent) else policy, Network):
        return absent
    hidden = [len(bias) for bias in module.biases[:-1]]
    return absent | {"hidden": hidden, "activation": module.activation, "distribution": module.distribution}
