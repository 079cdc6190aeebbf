"""Which layout each GPU is published in, and which one an allocated device came from."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from dra_driver.config.node_config import NodeConfig, Profile
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import Gpu
from dra_driver.host import files
from dra_driver.plan import device_names, pools
from dra_driver.plan.allocation import Result
from dra_driver.plan.layout import WHOLE, Layout, layout_for
from dra_driver.plan.model import Record
from dra_driver.plan.profile_problems import profile_problems, without_counters
from dra_driver.plan.shares import could_come_from, is_laid_out_as
from dra_driver.problems import Problem
from dra_driver.state.budget_modes import BudgetModes
from dra_driver.state.records import Records

_HISTORY = 4
_EXCLUDED = Layout("excluded")


class PublishedLayouts:
    def __init__(
        self,
        config: NodeConfig,
        consumable_shares: str,
        node_labels: Callable[[], Mapping[str, str]],
        records: Records,
        history_file: Path,
        budget_modes: BudgetModes,
    ) -> None:
        self.budget_modes = budget_modes
        self.config, self.consumable_shares = config, consumable_shares
        self._node_labels, self._records, self._history_file = node_labels, records, history_file
        self._publishing = threading.Lock()

    def to_publish(
        self,
        gpus: Mapping[str, Gpu],
        consumable_shares: str,
        has_counters: Callable[[], bool] = lambda: True,
    ) -> tuple[dict[str, Layout], list[Problem]]:
        """A GPU in use keeps its layout. Under new names the scheduler would book it again."""
        in_use, labels = self._in_use(), self._labels()
        problems = list(profile_problems(self.config, gpus.values(), labels, consumable_shares))
        layouts, waiting = {}, []
        for name, gpu in gpus.items():
            profile = self.config.profile_for(gpu, labels)
            if lacks_counters := profile.needs_counters and not has_counters():
                problems.append(without_counters(self.config, profile))
            try:
                wanted = layout_for(gpu, profile, self.config, consumable_shares, lacks_counters)
            except PluginError:  # It is among the problems.
                layouts[name] = in_use.get(name, _EXCLUDED)
                continue
            if pools.is_too_large(wanted, gpu):
                mode = self.budget_modes.of(gpu)
                problems.append(pools.too_large(wanted, gpu, mode))
                wanted = pools.within_client_limit(wanted, gpu, mode)
            # With no device there is nothing to book, so that need not wait for running pods.
            layouts[name] = wanted if wanted == _EXCLUDED else in_use.get(name, wanted)
            waiting += [name] if layouts[name] != wanted else []
        if waiting:
            problems.append(
                Problem(
                    "ConfigPending",
                    f"The new config does not apply yet to {', '.join(waiting)}.",
                    "A GPU that is in use keeps its devices until its claims are gone: to hurry, "
                    "delete their pods.",
                )
            )
        with self._publishing:
            self._remember(layouts)
        return layouts, problems

    def profile_of(self, gpu: Gpu) -> Profile:
        """In the present config. Its placement is in no layout, and so applies at once."""
        return self.config.profile_for(gpu, self._labels())

    def last_published(self, gpus: Collection[Gpu]) -> dict[str, Layout]:
        """Needs no cluster. A GPU that was never published is left out if labels decide on it."""
        history, layouts = self._history(), {}
        for gpu in gpus:
            if published := history.get(gpu.name):
                layouts[gpu.name] = published[0]
            elif not self.config.needs_node_labels:
                with contextlib.suppress(PluginError):
                    layouts[gpu.name] = self._wanted(gpu, {}, self.consumable_shares)
        return layouts

    def of_results(self, results: Iterable[Result], gpus: Mapping[str, Gpu]) -> dict[str, Layout]:
        """By device name. A GPU has one layout, and is left out if none explains its results."""
        by_gpu = defaultdict(list)
        for result in results:
            if not result.admin_access and (name := device_names.parse(result.device).gpu) in gpus:
                by_gpu[name].append(result)
        in_use = self._in_use()
        found: dict[str, Layout] = {}
        for name, its_results in by_gpu.items():
            for layout in self._candidates(gpus[name], in_use):
                if all(could_come_from(result, layout) for result in its_results):
                    found |= {result.device: layout for result in its_results}
                    break
        return found

    def _candidates(self, gpu: Gpu, in_use: Mapping[str, Layout]) -> Iterator[Layout]:
        """The scheduler may have seen another plugin pod's config, or an earlier one."""
        if gpu.name in in_use:
            yield in_use[gpu.name]
        yield from self._history().get(gpu.name, [])
        wanted = self._wanted(gpu, self._labels(), self.consumable_shares)
        yield wanted
        if wanted.kind != "excluded":
            yield WHOLE

    def _wanted(self, gpu: Gpu, labels: Mapping[str, str], consumable_shares: str) -> Layout:
        return layout_for(gpu, self.config.profile_for(gpu, labels), self.config, consumable_shares)

    def _labels(self) -> Mapping[str, str]:
        return self._node_labels() if self.config.needs_node_labels else {}

    def _in_use(self) -> dict[str, Layout]:
        layouts: dict[str, Layout] = {}
        for record in sorted(self._records.all(), key=lambda record: record.is_partial):
            for gpu in record.plan.gpus:
                if gpu not in layouts and (
                    layout := record.layout_of(gpu) or self._last_fitting(record, gpu)
                ):
                    layouts[gpu] = layout
        return layouts

    def _last_fitting(self, partial: Record, gpu: str) -> Layout | None:
        published = self._history().get(gpu, [])
        return next((each for each in published if is_laid_out_as(partial, gpu, each)), None)

    def _history(self) -> dict[str, list[Layout]]:
        """What was published lately, newest first."""
        try:
            content = files.read_if_present(self._history_file) or b"{}"
            return msgspec.json.decode(content, type=dict[str, list[Layout]])
        except (msgspec.DecodeError, ValueError):
            return {}

    def _remember(self, layouts: Mapping[str, Layout]) -> None:
        before = self._history()
        history = before | {
            name: list(dict.fromkeys([layout, *before.get(name, [])]))[:_HISTORY]
            for name, layout in layouts.items()
        }
        if history != before:
            with contextlib.suppress(OSError):  # A full disk must not stop the publishing.
                content = msgspec.json.encode(history)
                files.write_atomically(self._history_file, content, mode=0o600, durable=False)
