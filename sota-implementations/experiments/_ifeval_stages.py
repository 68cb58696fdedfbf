"""The stages of `ifeval_instructions.py`, and their records."""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

import _ifeval_scores as scores
from _ifeval_examples import Answer, count_kinds, make_examples, read_answer, teacher_jobs
from _records import gather_records, read_record, recording, shown_name, write_lines, write_records
from _responses import Job, digest, read_responses, respond

from torchrl_llm import cli, get_task
from torchrl_llm.trainers import read_metrics
from torchrl_llm.utils.files import write_whole

_SFT = "sft.lr=2.5e-4 sft.batch_size=12 sft.warmup_steps=10 eval.every=0 checkpoint.every=40"
_RL = "train.lr=2e-5 eval.every=0 checkpoint.every=10 scoring.timeout=null"
_CURVES = ("reward", "reward/answered", "response_length")
_HELD_OUT_TOKENS = 256
_SAMPLES = 12


class Pipeline:
    """The stages. Each works in a folder that is named after everything that decides its outcome."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.root = options, (options.runs / "ifeval_instructions").resolve()
        self.answers_folder = self._folder("answers", options.teacher)
        self.sft_settings = [*_SFT.split(), f"model.precision={options.precision}", *options.sft]
        self.sft_folder = self._folder(
            "sft", options.model, options.teacher, options.answers, options.examples, self.sft_settings
        )
        self.rl_settings = [*_RL.split(), f"model.precision={options.precision}", *options.rl]
        self.rl_folder = self._folder("rl", self.sft_folder.name, self.rl_settings)
        last = self.rl_folder if options.rl_steps else self.sft_folder
        trained = last / (f"model-{options.rl_steps}" if options.rl_steps else "run/model")
        self.models = {"before": options.model, "after": str(trained), "larger": options.larger}
        self.identities = self.models | {"after": f"{last.name}, {options.rl_steps} steps of RL"}

    def _folder(self, stage: str, *settings: Any) -> Path:
        return self.root / f"{stage}-{digest(*settings)}"

    def _train(self, command: str, folder: Path, *settings: str) -> None:
        arguments = [command, "instructions", *settings, f"run.dir={folder / 'run'}", "run.resume=true"]
        if code := cli.main(arguments):
            sys.exit(code)

    def score_held_out(self, model: str, identity: str) -> None:
        """Scores a model on generated prompts of other topics and wordings, on which settings are chosen."""
        prompts = get_task("instructions").prompts("eval")[: self.options.held_out]
        folder = self._folder("held-out", identity, self.options.precision)
        if prompts and read_record(folder / "record.json").get("prompts") != len(prompts):
            with recording(folder, model=shown_name(identity)) as record:
                jobs = [Job(one["prompt"], _HELD_OUT_TOKENS) for one in prompts]
                responses = respond(model, jobs, folder / "responses.jsonl", self.options.precision)
                record |= scores.describe(prompts, responses) | scores.guarded(prompts, responses)

    def answers(self) -> list[Answer]:
        options, folder = self.options, self.answers_folder
        jobs, file = teacher_jobs(options.answers), folder / "responses.jsonl"
        if not {digest(job) for _, job in jobs} <= read_responses(file).keys():
            with recording(folder, model=shown_name(options.teacher)) as record:
                # The long ones go first, so that none is left to run alone.
                ordered = sorted((job for _, job in jobs), key=lambda job: -job.max_new_tokens)
                sampled = respond(options.teacher, ordered, file, options.precision, temperature=0.5)
                record |= {"answers": len(jobs), "tokens": sum(one["tokens"] for one in sampled)}
        done = read_responses(file)
        return [answer for request, job in jobs if (answer := read_answer(request, job, done[digest(job)]))]

    def sft(self) -> None:
        options, folder = self.options, self.sft_folder
        if not read_record(folder / "record.json").get("done"):
            answers = self.answers()
            shown = {"model": shown_name(options.model), "settings": " ".join(self.sft_settings)}
            with recording(folder, **shown, answers=options.answers, usable_answers=len(answers)) as record:
                examples = make_examples(answers, options.examples)
                data = folder / "examples.jsonl"
                write_lines(
                    data, [{"prompt": one["prompt"], "completion": one["response"]} for one in examples]
                )
                self._train(
                    "sft", folder, f"model.name={options.model}", f"sft.data={data}", *self.sft_settings
                )
                record |= {"examples": len(examples), "kinds": count_kinds(examples), "done": True}
        self.score_held_out(str(folder / "run/model"), f"{folder.name}, 0 steps of RL")

    def rl(self) -> None:
        """Keeps the model of each number of steps that is asked for, so that one can be chosen afterwards."""
        steps, folder, model = self.options.rl_steps, self.rl_folder, Path(self.models["after"])
        self.sft()
        if not model.exists():
            with recording(folder, start=self.sft_folder.name, settings=" ".join(self.rl_settings)) as record:
                start = self.sft_folder / "run/model"
                self._train("train", folder, f"model.name={start}", *self.rl_settings, f"train.steps={steps}")
                lines = [line for line in read_metrics(folder / "run") if "reward" in line]
                record |= {name: [round(line[name], 3) for line in lines] for name in _CURVES}
                if len(lines) != steps:
                    raise ValueError(
                        f"{folder} has had {len(lines)} steps: give --rl-steps {len(lines)} or more"
                    )
                shutil.copytree(folder / "run/model", folder / "copy", dirs_exist_ok=True).rename(model)
        self.score_held_out(str(model), self.identities["after"])

    def _ifeval_folder(self, name: str) -> Path:
        return self._folder(
            "ifeval", self.identities[name], self.options.max_new_tokens, self.options.precision
        )

    def _jobs(self, prompts: scores.Rows) -> list[Job]:
        return [Job(one["prompt"], self.options.max_new_tokens) for one in prompts]

    def evaluate(self, name: str, prompts: scores.Rows) -> None:
        options, folder = self.options, self._ifeval_folder(name)
        chosen = prompts[: options.limit]
        jobs, file = self._jobs(chosen), folder / "responses.jsonl"
        if read_record(folder / "record.json").get("of") != (
            of := digest(jobs, shown_name(options.embedder))
        ):
            shown = {"model": shown_name(self.identities[name]), "max_new_tokens": options.max_new_tokens}
            with recording(folder, **shown) as record:
                responses = respond(self.models[name], jobs, file, options.precision)
                relevance = scores.retrieval(options.embedder, prompts, responses)
                record |= scores.describe(chosen, responses) | relevance | {"of": of}
        if name != "larger" and len(chosen) == len(prompts):
            pairs = sorted(
                zip(prompts, respond(self.models[name], jobs, file, options.precision), strict=True),
                key=lambda pair: pair[0]["key"],
            )
            lines = [{"key": prompt["key"], "response": one["response"]} for prompt, one in pairs]
            write_lines(options.results / f"ifeval-{name}.jsonl", lines)

    def compare(self, prompts: scores.Rows) -> dict[str, Any]:
        """The trained model's gains, on the prompts that both models were given. Also writes samples."""
        responses, gains = {}, {}
        for name in self.models:
            folder = self._ifeval_folder(name)
            done = read_responses(folder / "responses.jsonl")
            jobs = self._jobs(prompts[: read_record(folder / "record.json").get("prompts", 0)])
            responses[name] = [done.get(digest(job)) for job in jobs]
        for name in ("before", "larger"):
            ours, theirs = responses["after"], responses[name]
            if (size := min(len(ours), len(theirs))) and all(ours + theirs):
                gains[name] = {
                    "prompts": size,
                    "mean": scores.gain(prompts[:size], ours[:size], theirs[:size]),
                }
        samples = [
            f"===== Prompt {prompt['key']}\n{prompt['prompt']}\n"
            + "".join(
                f"----- {name}\n{one[at]['response']}\n"
                for name, one in responses.items()
                if any(one[at : at + 1])
            )
            for at, prompt in enumerate(prompts[:_SAMPLES])
        ]
        write_whole(self.root / "samples.txt", "\n".join(samples))
        keys = [one["key"] for one in prompts[:_SAMPLES]]
        return {
            "folders": {name: self._ifeval_folder(name).name for name in self.models},
            "gain_over": gains,
            "sample_keys": keys,
        }

    def report(self, prompts: scores.Rows) -> None:
        file = self.options.results / "ifeval_instructions.json"
        records = gather_records(file, self.root)
        if prompts:
            records["comparison"] = self.compare(prompts)
        write_records(file, dict(sorted(records.items())))
        for name, record in sorted(records.items()):
            if "mean" in record:
                print(
                    f"{name} ({record['model']}):", "{:.1%} [{:.1%}, {:.1%}]".format(*record["mean"]), end=" "
                )
                print(f"on {record['prompts']} prompts")
        print(f"The figures are in {file}." + f" Samples are in {self.root / 'samples.txt'}." * bool(prompts))
