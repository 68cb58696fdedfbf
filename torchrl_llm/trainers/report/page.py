"""Assembles the report's page from its template, its styles, its scripts and the runs' data.

Everything is inline, and a content security policy allows only those scripts, so the page works offline and
makes no requests.
"""

import base64
import hashlib
import itertools
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from ...utils.files import write_whole
from ..runs.record import check_run
from .embedding import embedded
from .files import EVALUATIONS, ROLLOUTS, read_config, transcript_files
from .groups import choose_groups, choose_held_out, shorten, spread_over_steps
from .images import digests_in, embed_images

_BYTES_OF_GROUPS = 4_000_000
_BYTES_OF_HELD_OUT = 2_000_000
_BYTES_OF_IMAGES = 8_000_000
_CHARACTERS_IN_A_SETTING = 2000
_STYLES = ("page", "charts", "transcripts", "images")
_SCRIPTS = (
    *("elements", "view", "plots", "charts", "summaries"),
    *("images", "tokens", "transcripts", "groups", "held_out", "page"),
)


def write_report(runs: Sequence[str | Path], output: str | Path) -> Path:
    """Write one self-contained HTML page that shows, or compares, these runs.

    Args:
        runs: the runs' folders. A run may still be going.
        output: the file to write. It is replaced atomically, so a reader never sees half a page.

    Returns:
        The page's path.

    Example:
        Training writes these files. Here they are a small stand-in.

        >>> from pathlib import Path
        >>> from torchrl_llm.trainers import write_report
        >>> Path("run").mkdir()
        >>> _ = Path("run/run.json").write_text('{"format": 1}')
        >>> _ = Path("run/config.yaml").write_text("task: demo")
        >>> _ = Path("run/metrics.jsonl").write_text('{"step": 1, "reward": 0.25}')
        >>> page = write_report(["run"], "report.html")
        >>> page.name, '"values":[0.25]' in page.read_text(encoding="utf-8")
        ('report.html', True)
    """
    folders = list({run.resolve(): run for run in (Path(one).expanduser() for one in runs)}.values())
    if not folders:
        raise ValueError("a report needs at least one run folder")
    for folder in folders:
        check_run(folder)
    output = Path(output).expanduser()
    write_whole(output, _html(_contents(folders)))
    return output


def _contents(folders: list[Path]) -> dict[str, Any]:
    # Every command loads this file, and NumPy is slow to load.
    from .curves import is_supervised, make_charts, read_series
    from .summaries import find_alerts, has_rewards, task_results, time_by_phase, without_idle_metrics

    runs, all_series, configs = [], [], [read_config(folder) for folder in folders]
    shown: dict[str, list[dict[str, Any]]] = {"groups": [], "held_out": []}
    notes: dict[str, list[str]] = {"groups": [], "held_out": []}
    for index, (folder, name) in enumerate(zip(folders, _names(folders), strict=True)):
        series = read_series(folder)
        all_series.append(kept := without_idle_metrics(series))
        alerts, has_alerts = find_alerts(folder, kept)
        runs.append(
            {
                "name": name,
                "steps": max((int(pairs[-1, 0]) for pairs in series.values()), default=0),
                "samples": not is_supervised(series),
                "rewards": has_rewards(series),
                "held_out_rewards": has_rewards(series, held_out=True),
                "distills": "loss_kl_to_teacher" in series,
                "records_alerts": has_alerts,
                "alerts": alerts,
                "time": time_by_phase(series),
                "tasks": task_results(kept),
                "stored": {one: list(transcript_files(folder / one)) for one in (ROLLOUTS, EVALUATIONS)},
            }
        )
        for part, choose, budget in (
            ("groups", choose_groups, _BYTES_OF_GROUPS),
            ("held_out", choose_held_out, _BYTES_OF_HELD_OUT),
        ):
            chosen, note = choose(folder, budget // len(folders))
            shown[part] += [group | {"run": index} for group in chosen]
            notes[part] += [f"{name}: {note}"] if note else []
    charts, axes, notes["curves"] = make_charts(all_series)
    # The two kinds take turns, so that neither is left without images.
    pairs = itertools.zip_longest(spread_over_steps(shown["groups"]), shown["held_out"])
    groups = filter(None, itertools.chain(*pairs))
    wanted = ((folders[one["run"]], digest) for one in groups for digest in digests_in(one))
    images, image_notes = embed_images(wanted, _BYTES_OF_IMAGES)
    notes["groups"] += image_notes
    return {
        "runs": runs,
        "charts": charts,
        "axes": axes,
        "groups": sorted(shown["groups"], key=lambda group: group["step"]),
        "held_out": shown["held_out"],
        "images": images,
        "settings": _settings(configs),
        "notes": notes,
    }


def _names(folders: list[Path]) -> list[str]:
    """Name each run by the shortest ending of its path that tells the runs apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(paths) and depth < max(map(len, paths)):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def _settings(configs: list[dict[str, str]]) -> list[dict[str, Any]]:
    """Each key with a value for each run, or with one value if all runs agree."""
    settings = []
    for key in dict.fromkeys(key for config in configs for key in config if key != "run.dir"):
        values = [config.get(key) for config in configs]
        shown = values if len(set(values)) > 1 else values[:1]
        settings.append(
            {"key": key, "values": [one and shorten(one, _CHARACTERS_IN_A_SETTING) for one in shown]}
        )
    return settings


def _html(contents: dict[str, Any]) -> str:
    style, script = _source("css", *_STYLES), _source("js", *_SCRIPTS)
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    page = Template(_source("html", "page"))
    return page.substitute(policy=policy, style=style, script=script, data=embedded(contents).decode())


def _source(suffix: str, *names: str) -> str:
    assets = files(__package__) / "assets"
    return "\n".join((assets / f"{name}.{suffix}").read_text(encoding="utf-8") for name in names)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
