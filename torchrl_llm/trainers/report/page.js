// Lays out the page.

const MAIN_CHARTS = 4;
const SECTIONS = [
  ["Evaluation", /^eval\//],
  ["Samples", /^(reward|accuracy$|response_length$|turns$|(truncated|flat|unscored|rethought)_share$)/],
  ["Learning", /^(loss|kl_|importance_|entropy$|grad_norm$|lr$|clip_fraction$|ESS$|log_prob_gap$|(skipped_)?updates$)/],
  ["Speed", /^(seconds|tokens_per_second$|prefill_ratio$|occupancy$|decode_rows$|prefix_saved_share$|\w+_tokens$)/],
  ["Other", /^/],
];

function showCurves(pickStep) {
  const cards = (charts) => charts.map((chart) => chartCard(chart, pickStep));
  const [main, others] = [report.charts.slice(0, MAIN_CHARTS), report.charts.slice(MAIN_CHARTS)];
  fill(byId("main-charts"), main.length ? cards(main) : element("p", "muted", "No metrics yet."));
  for (const section of SECTIONS) {
    const charts = others.filter((chart) => SECTIONS.find(([, pattern]) => pattern.test(chart.name)) === section);
    if (charts.length) byId("curves").append(element("h3", "", section[0]), element("div", "charts", cards(charts)));
  }
  byId("curves").hidden = !others.length;
}

function settingsTable(settings, heads) {
  const cell = (value) => (value === null ? element("td", "muted", "absent") : element("td", "", value));
  const rows = settings.map(({ key, values }) => element("tr", "", element("th", "", key), values.map(cell)));
  const head = heads && element("tr", "", element("th", ""), heads.map((label) => element("th", "", label)));
  return element("div", "card table", element("table", "", head, rows));
}

function showConfig() {
  const differing = report.settings.filter(({ values }) => values.length > 1);
  const shared = report.settings.filter(({ values }) => values.length === 1);
  const isComparison = report.runs.length > 1;
  if (isComparison) {
    const table = settingsTable(differing, report.runs.map((_, run) => runLabel(run)));
    const same = element("p", "muted", "The runs have the same config.");
    byId("config").append(element("div", "differences", differing.length ? table : same));
  }
  const title = plural(shared.length, "setting") + (isComparison ? " in common" : "");
  byId("config").append(element("details", "", element("summary", "", title), settingsTable(shared)));
}

function showPage() {
  document.title = `${visible(report.runs.map((run) => run.name).join(", "))} · torchrl_llm`;
  const runItem = ({ steps }, run) => element("li", "", runLabel(run), element("span", "muted", plural(steps, "step")));
  fill(byId("runs"), report.runs.map(runItem));
  fill(byId("curve-notes"), report.notes.curves.map((note) => element("p", "", note)));
  fill(byId("group-notes"), report.notes.groups.map((note) => element("p", "", note)));
  const browser = new GroupBrowser();
  showCurves((step) => {
    browser.show(browser.nearestTo(step));
    byId("filters").scrollIntoView({ block: "nearest" });
  });
  showConfig();
}

showPage();
