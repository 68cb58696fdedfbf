// The same held-out prompt at two evaluations, side by side. They may be of different runs.

const HELD_OUT_FILTERS = ["held-search", "held-task", "change"];
const CHANGES = new Map([
  [1, "better"],
  [-1, "worse"],
  [0, "the same score"],
]);

// Runs may number their prompts differently, or word them with other templates.
const sameText = (group) => JSON.stringify([group.task, group.prompt, group.answer, group.images?.map(({ digest }) => digest)]);
const evaluationOf = (group) => `${group.run}.${group.step}`;

// Whether the second is better (1) or worse (-1): by the verdicts if both have one and they differ, or else by reward.
function changeOf([before, after]) {
  const mean = (group, name) => group.samples.reduce((sum, sample) => sum + sample[name], 0) / group.samples.length;
  const has = (name) => [before, after].every((group) => group.samples.every((sample) => sample[name] !== null));
  const by = (name) => (has(name) ? Math.sign(mean(after, name) - mean(before, name)) : 0);
  return by("correct") || by("reward") || 0;
}

class HeldOutBrowser {
  constructor() {
    this.evaluations = Map.groupBy(report.held_out, evaluationOf);
    const names = [...this.evaluations.keys()];
    // The first and the last of the first run that has two.
    const ofRuns = [...Map.groupBy(names, (name) => name.split(".")[0]).values()];
    const first = ofRuns.find((own) => own.length > 1) ?? names;
    this.defaults = { left: first[0], right: first.at(-1) };
    const tasks = unique(report.held_out.map((group) => group.task)).filter(Boolean);
    for (const side of ["left", "right"]) {
      addOptions(side, names.map((name) => [name === this.defaults[side] ? "" : name, this.label(name)]));
    }
    addOptions("held-task", tasks.map((task) => [task, task]));
    addOptions("change", [...CHANGES.values()].map((name) => [name, name]));
    byId("held-task").parentNode.hidden = !tasks.length;
    byId("change").parentNode.hidden = !report.runs.some((run) => run.held_out_rewards);
    byId("held-filters").hidden = byId("held-pager").hidden = byId("pair").hidden = !names.length;
    view.bind(...HELD_OUT_FILTERS, "left", "right");
    if (names.length) view.watch([...HELD_OUT_FILTERS, "left", "right", "prompt"], () => this.draw());
  }

  label(name) {
    const [{ run, step }] = this.evaluations.get(name);
    return (isComparison ? `${report.runs[run].name}, ` : "") + (step ? `step ${step}` : "before training");
  }

  draw() {
    const sides = ["left", "right"].map((side) => view.get(side) || this.defaults[side]);
    const [before, after] = sides.map((name) => this.evaluations.get(name));
    const keyOf = before[0].run === after[0].run ? (group) => `${group.prompt_id} ${sameText(group)}` : sameText;
    const counterparts = new Map(after.map((group) => [keyOf(group), group]));
    const pairs = before.map((group) => [group, counterparts.get(keyOf(group))]).filter(([, other]) => other);
    const [search, task, change] = [searchIn("held-search"), view.get("held-task"), view.get("change")];
    const texts = (group) => [group.prompt, group.answer, ...group.samples.flatMap(textsOf)];
    const found = pairs.filter((pair) => (!task || pair[0].task === task) && (!search || hasMatch(search, pair.flatMap(texts))));
    const matches = found.filter((pair) => !change || CHANGES.get(changeOf(pair)) === change);
    const nameOf = (pair) => String(pair[0].prompt_id);
    const pair = matches.find((one) => nameOf(one) === view.get("prompt")) ?? matches.find(changeOf) ?? matches[0];
    showPager("held-", matches.indexOf(pair), matches.length, (position) => view.set({ prompt: nameOf(matches[position]) }));
    const counts = [...CHANGES].map(([sign, words]) => `${found.filter((one) => changeOf(one) === sign).length} ${words}`);
    const isOne = sides[0] === sides[1];
    const hasScores = [before, after].every(([{ run }]) => report.runs[run].held_out_rewards);
    fill(byId("changes"), plural(found.length, "stored prompt"), !isOne && hasScores && `: ${counts.join(", ")}`);
    const why = pairs.length ? "No prompt passes these filters." : "These two evaluations have no prompt in common.";
    fill(byId("pair"), pair ? this.pairView(isOne ? pair.slice(1) : pair) : element("p", "muted", why)).hidden = false;
    fill(byId("held-notice"));
    highlight("of-held-out", byId("pair"), search);
  }

  pairView(groups) {
    const side = (group) => {
      const title = () => element("b", "when", isComparison && runKey(group.run), this.label(evaluationOf(group)));
      const hasRewards = report.runs[group.run].held_out_rewards;
      return element("div", "side", group.samples.map((sample) => sampleView(sample, { hasRewards, title: title() })));
    };
    const samples = groups.flatMap((group) => group.samples);
    return [
      element("div", "group-title", groupTitle(groups[0])),
      promptView(groups[0]),
      samples.some((sample) => sample.turns.flat().length > 1) && legendOf(samples, null, null),
      element("div", "sides", groups.map(side)),
    ];
  }

  // Put the run's evaluation at this step beside its first one, or say why that cannot be.
  open(metric, run, step) {
    const own = [...this.evaluations.keys()].filter((name) => name.startsWith(`${run}.`));
    const [name, task] = [`${run}.${step}`, taskOfMetric(metric)];
    if (own.includes(name)) {
      const value = (side, chosen) => (chosen === this.defaults[side] ? "" : chosen);
      view.set({ left: value("left", own[0]), right: value("right", name === own[0] ? own.at(-1) : name), ...(task && { "held-task": task }) });
    } else {
      const what = `held-out responses of step ${step}${isComparison ? ` of ${report.runs[run].name}` : ""}`;
      const isStored = report.runs[run].stored.evaluations.includes(step);
      fill(byId("held-notice"), isStored ? `The ${what} are left out to keep the page small. They are in evaluations/.` : `The run stored no ${what}.`);
      byId("pair").hidden = true;
    }
    scrollToSection("held-out");
  }
}
