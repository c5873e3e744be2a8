"""`rollstore collect` and `rollstore evaluate`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import click

import rollstore as rs
from rollstore.arrays import ArrayKind
from rollstore.cli import options, references, report
from rollstore.cli.messages import echo
from rollstore.collection.options import Autoreset
from rollstore.storage.folder import is_dataset

_POLICY = "random (the default), a checkpoint, or module:name of a function, a torch module or an rs.Policy."
_HOOKS = ("preprocess", "on_step", "reward_metric")
_LOADING = ("model", "vecnormalize", "activation")

_episodes = options.together(
    click.option("--episodes", type=options.counts, metavar="N", help="Run N whole episodes; N,N,... is per env."),
    click.option("--tasks", metavar="FILE", help="One episode per item of a JSON list, or of module:name."),
)
_rollout = options.together(
    click.option("--seed", type=int, metavar="N", help="Equal arguments give equal episodes.  [default: drawn]"),
    click.option(
        "--seed-episodes/--no-seed-episodes",
        default=None,
        help="Seed every reset, and not only each env's first.  [default: do]",
    ),
    click.option("--num-envs", type=int, metavar="N", help="Envs, over all workers."),
    click.option("--workers", type=int, metavar="N", help="Processes that step them.  [default: 0, this one]"),
    options.dict_option("--env-kwargs", "KEY=VALUE", "An argument of the env, as in g=9.81."),
    click.option(
        "--autoreset", type=click.Choice(get_args(Autoreset)), help="How a vector env resets.  [default: detected]"
    ),
    click.option(
        "--arrays", type=click.Choice(get_args(ArrayKind)), help="What the env takes and gives.  [default: numpy]"
    ),
    click.option("--action-mask", is_flag=True, help="Read the env's legal actions, keep to them, and store them."),
    click.option("--frame-stack", type=int, metavar="N", help="Show the policy the newest N frames.  [default: 1]"),
    click.option("--noise", type=references.noise, metavar="KIND:SIZE", help="gaussian:0.1, ou:0.2 or epsilon:0.05."),
    click.option("--clip-actions/--no-clip-actions", default=True, help="Clip to the action space.  [default: clip]"),
    click.option("--info", multiple=True, metavar="KEY", help="Keep this info key. Repeatable."),
    click.option("--exclude", multiple=True, metavar="NAME", help="Do not store this extra, such as cost. Repeatable."),
    click.option("--trust", is_flag=True, help="Let a checkpoint run its own code."),
    click.option("--model", metavar="MODULE:NAME", help="The network for a state dict, or a function that makes it."),
    click.option("--vecnormalize", metavar="FILE", help="A Stable-Baselines3 zip's statistics, or none."),
    click.option("--activation", metavar="NAME", help="A DI-engine DQN's, such as relu.  [default: from its config]"),
    click.option("--preprocess", metavar="MODULE:NAME", help="A function that replaces fields of each vector step."),
    click.option("--on-step", metavar="MODULE:NAME", help="A function that watches each vector step."),
    click.option("--reward-metric", metavar="MODULE:NAME", help="Reduces a vector return.  [default: numpy:sum]"),
    click.option(
        "--step-timeout",
        type=click.FloatRange(0),
        metavar="SECONDS",
        help="When a worker counts as hung; 0 is never.  [default: 60]",
    ),
    click.option("--engine", type=click.Choice(["local", "ray"]), help="Where workers run.  [default: local]"),
    options.dict_option("--resources", "NAME=AMOUNT", "What each worker asks of the Ray cluster."),
    options.progress,
    options.as_json,
)


@click.command(short_help="Run policies in an env, and store the steps.")
@click.argument("env")
@click.argument("path", type=options.PATH)
@click.option("--policy", multiple=True, metavar="POLICY", help=f"{_POLICY} Repeat it for a mixed dataset.")
@click.option(
    "--steps",
    type=options.count,
    multiple=True,
    metavar="N",
    help="Keep exactly N steps. Several policies share them equally, or each has its own --steps.",
)
@_episodes
@click.option("--resume", is_flag=True, help="Keep what is at PATH, and run the missing episodes.")
@click.option(
    "--assume-same", multiple=True, metavar="NAME", help="With --resume: do not compare this, such as env. Repeatable."
)
@options.overwrite
@options.encoding
@click.option("--deterministic", is_flag=True, help="Take the likeliest action, not a sampled one.")
@click.option("--whole-info", is_flag=True, help="Keep every info whole.")
@_rollout
def collect(
    env: str, path: Path, policy: Sequence[str], steps: Sequence[int], whole_info: bool, as_json: bool, **given: Any
) -> None:
    """Run policies in ENV, and store the steps as a dataset in the folder PATH.

    ENV is a Gymnasium id, or module:function of your own. Say when to stop with --steps, --episodes or --tasks.

    \b
    rollstore collect Pendulum-v1 data/random --steps 100000 --workers 2
    rollstore collect Pendulum-v1 data/mixed --policy runs/sac --steps 8e4 --policy random --steps 2e4
    rollstore collect my_envs:make data/maze --env-kwargs size=9 --policy my_agents:greedy --episodes 500
    """
    from rollstore.collection.stats import summarize

    if not steps and given["episodes"] is None and given["tasks"] is None:
        raise click.UsageError("expected a quota: --steps, --episodes or --tasks")
    quotas = _quotas(len(policy) or 1, steps)
    with _keeping_stdout_for(as_json):
        actors = _policies(policy or ["random"], given)
        arguments = _arguments(given | ({"info": True} if whole_info else {}))
        actor = list(zip(actors, quotas, strict=True)) if len(actors) > 1 else actors[0]
        try:
            data = rs.collect(references.env(env), actor, path, steps=sum(steps) if steps else None, **arguments)
        except KeyboardInterrupt:
            if is_dataset(path) and not given["overwrite"]:
                raise KeyboardInterrupt(f"{path} keeps what was collected, and --resume completes it") from None
            raise
    if as_json:
        report.print_json(report.describe(data))
    elif not given["progress"]:  # With a bar, rs.collect has printed this.
        stats = summarize(data, **{key: arguments[key] for key in arguments.keys() & {"reward_metric"}})
        echo(*str(stats).split("\n"))


@click.command(short_help="Measure a policy's return, and store nothing.")
@click.argument("env")
@click.option("--policy", multiple=True, metavar="POLICY", help=_POLICY)
@_episodes
@click.option("--video", type=options.PATH, metavar="FOLDER", help="Write episode-<id>.mp4 files there.")
@click.option("--deterministic/--no-deterministic", default=True, help="Take the likeliest action.  [default: do]")
@_rollout
def evaluate(env: str, policy: Sequence[str], as_json: bool, **given: Any) -> None:
    """Run whole episodes in ENV, and print the mean return with its 95% confidence interval.

    ENV is a Gymnasium id, or module:function of your own. Without --episodes or --tasks, it runs 10 episodes.

    \b
    rollstore evaluate Pendulum-v1 --policy runs/sac --episodes 100 --num-envs 20
    """
    if len(set(policy)) > 1:
        raise click.UsageError(f"expected one --policy, got {len(policy)}: evaluate each by itself")
    if given["episodes"] is None and given["tasks"] is None:
        given["episodes"] = 10
    with _keeping_stdout_for(as_json):
        (actor,) = _policies(policy[:1] or ["random"], given)
        stats = rs.evaluate(references.env(env), actor, **_arguments(given))
    if not as_json:
        echo(*str(stats).split("\n"))
        return
    summaries = {key: stats.summary(key)._asdict() for key in ("return", "cost", "length") if key in stats.episodes}
    head = {"steps": stats.steps, "seed": stats.seed, "seconds": stats.seconds}
    report.print_json(head | summaries | {"episodes": stats.episodes})


def _quotas(policies: int, steps: Sequence[int]) -> Sequence[int]:
    """Each policy's steps."""
    if len(steps) == 1:
        return [len(range(number, steps[0], policies)) for number in range(policies)]
    if len(steps) != policies and (steps or policies > 1):
        raise click.UsageError(f"expected --steps once, or once for each --policy ({policies}); got {len(steps)}")
    return steps


def _policies(names: Sequence[str], given: dict[str, Any]) -> list[Any]:
    """Find the policies, and take the options that say how to load them out of `given`."""
    loading = {name: given.pop(name) for name in _LOADING}
    loading = {name: value for name, value in loading.items() if value is not None}
    if loading and not any(map(references.is_checkpoint, names)):
        flags = " and ".join(f"--{name}" for name in loading)
        raise click.UsageError(f"with {flags}, you need a checkpoint as --policy")
    return [references.policy(name, trust=given["trust"], **loading) for name in names]


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The Python arguments. An option that was not given is left to its default there."""
    arguments = {name: value for name, value in given.items() if value is not None}
    arguments |= {name: references.find(arguments[name]) for name in _HOOKS if name in arguments}
    if "tasks" in arguments:
        arguments["tasks"] = references.tasks(arguments["tasks"])
    if arguments.get("step_timeout") == 0:
        arguments["step_timeout"] = None
    return arguments


def _keeping_stdout_for(as_json: bool) -> contextlib.AbstractContextManager[object]:
    """Send what envs and policies print to stderr, so that stdout parses."""
    return contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext()
