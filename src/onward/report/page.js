// Builds the page from its facts. Strings enter only as text nodes, so none can act as markup.
"use strict";

const { runs, activities } = JSON.parse(document.getElementById("facts").textContent);
const several = runs.length > 1;

const VERDICT_COLOURS = { matched: "--good", differed: "--bad" };
const STATE_COLOURS = { finished: "--good", running: "--live", stopped: "--warn" };
const ACTIVITY_COLOURS = {
  running: "--series-0",
  training: "--series-0",
  data: "--series-1",
  validation: "--series-2",
  saving: "--series-5",
  starting: "--series-7",
  restarting: "--series-4",
  repeated: "--series-3",
};

const find = (selector) => document.querySelector(selector);

// `kind` is a tag with classes, as in "p.hint". Children that are false or null are left out.
function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child !== false && child !== null));
  return node;
}

function tinted(node, colour) {
  node.style.setProperty("--colour", `var(${colour})`);
  return node;
}

function figure(value) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(2);
  return value.toLocaleString("en", size >= 1e3 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

function date(seconds) {
  const style = { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" };
  return seconds ? new Date(seconds * 1000).toLocaleString(undefined, style) : "–";
}

const dot = (colour) => tinted(make("span.dot"), colour);
const badge = (text, colour) => tinted(make("span.badge", text), colour);
const labelOf = (run) => make("span", several && dot(seriesColour(runs.indexOf(run))), run.label);
const tableRow = (cells) => make("tr", cells.map((cell) => make("td", cell)));

function table(titles, rows) {
  const head = make("thead", make("tr", titles.map((title) => make("th", title))));
  return make("div.scroll", make("table", head, make("tbody", rows)));
}

// A card for each run that `content` has something to say about.
function fillSection(id, content) {
  const cards = runs.flatMap((run, number) => {
    const parts = content(run, number);
    return parts ? make("div.card", several && make("h3", labelOf(run)), parts) : [];
  });
  if (cards.length) find(id).append(...cards);
  else find(id).remove();
}

function overview(run) {
  const { state, step, last_step: lastStep, best, loss, restarts, created, host } = run.facts;
  const stat = (title, ...value) => make("div", make("dt", title), make("dd", value));
  const isUnderWay = state !== "finished" && lastStep > step;
  const stateText = state === "dead" ? "dead without notice" : state;
  return make(
    "div.card",
    make("div.row", make("h3", several ? labelOf(run) : "Summary"), badge(stateText, STATE_COLOURS[state] ?? "--bad")),
    make(
      "dl",
      run.facts.has_steps && stat("Steps", figure(step), isUnderWay && make("small", ` of ${figure(lastStep)}`)),
      loss !== null && stat("Last loss", figure(loss)),
      best && stat(`Best ${best.metric}`, figure(best.value)),
      stat("Restarts", figure(restarts)),
      run.seconds.length > 0 && stat("Time", run.duration),
    ),
    make("p.muted", make("code", run.command), run.command && " · ", date(created), host && ` · ${host}`),
    run.facts.parent && make("p.muted", `Forked from ${parentLabel(runs, run)} at step ${figure(run.facts.parent.step)}`),
    run.warnings.map((warning) => make("p.warning", warning)),
  );
}

function timeBar(run) {
  const total = run.seconds.reduce((sum, [, seconds]) => sum + seconds, 0);
  const [bar, legend] = [make("div.bar"), make("div.legend")];
  for (const [key, seconds, duration] of run.seconds) {
    const [name, colour] = [activities[key] ?? key, ACTIVITY_COLOURS[key] ?? "--line"];
    const amount = `${duration} · ${((100 * seconds) / total).toFixed(1)}%`;
    const part = tinted(make("span"), colour);
    part.style.flex = `${(100 * seconds) / total} 0 0`;
    part.title = `${name}: ${amount}`;
    bar.append(part);
    legend.append(make("span", dot(colour), `${name} `, make("span.muted", amount)));
  }
  return total > 0 && [bar, legend];
}

function incidentList(run, number) {
  const rows = run.incidents.map(({ kind, step, time, cause, cost, verdict, report }, place) => {
    const traceback = report && make("details", make("summary", "Traceback"), make("pre", report));
    const redone = verdict && tinted(make("p.verdict", verdict[1]), VERDICT_COLOURS[verdict[0]] ?? "--muted");
    const row = tableRow([
      badge(kind, incidentColour(kind)),
      figure(step),
      make("div.cause", cause, redone, traceback),
      cost || "–",
      make("span.muted", date(time)),
    ]);
    row.id = `incident-${number}-${place}`;
    return row;
  });
  const leftOut = `${figure(run.incidentsLeftOut)} more are listed by onward show --all.`;
  const notes = [...run.lessons, ...(run.incidentsLeftOut ? [leftOut] : [])];
  return [
    rows.length ? table(["What", "Step", "Cause", "Lost", "When"], rows) : make("p.muted", "None."),
    notes.length > 0 && make("ul", notes.map((note) => make("li", note))),
  ];
}

function showIncident(id) {
  const row = document.getElementById(id);
  find("tr.chosen")?.classList.remove("chosen");
  row.classList.add("chosen");
  row.querySelector("details")?.setAttribute("open", "");
  row.scrollIntoView({ block: "center" });
}

function configCard() {
  const configs = runs.map((run) => new Map([["(command)", run.command], ...run.config]));
  const keys = [...new Set(configs.flatMap((config) => [...config.keys()]))];
  const differs = (key) => configs.some((config) => config.get(key) !== configs[0].get(key));
  const value = (config, key) => config.has(key) ? make("code", config.get(key)) : make("span.muted", "not set");
  const row = (key, shown) => tableRow([make("code", key), ...shown.map((config) => value(config, key))]);
  const [different, same] = [keys.filter(differs), keys.filter((key) => !differs(key))];
  const shared = table(["Key", "Value"], same.map((key) => row(key, [configs[0]])));
  if (!several) return make("div.card", shared);
  find("#config h2").textContent = "Differences in config";
  return make(
    "div.card",
    different.length
      ? table(["Key", ...runs.map(labelOf)], different.map((key) => row(key, configs)))
      : make("p.muted", "None."),
    make("details", make("summary", `The same in all runs (${same.length})`), shared),
  );
}

function metricTable(run) {
  const at = (figures, key) => make(
    "span",
    figure(figures[key]),
    key in figures && make("span.muted", ` at ${figure(figures[`${key}_step`])}`),
  );
  const rows = run.curves.map(({ name, figures }) =>
    tableRow([name, ...["first", "last", "min", "max"].map((key) => at(figures, key))]));
  return rows.length > 0 && table(["Name", "First", "Last", "Lowest", "Highest"], rows);
}

function checkpointTable(run) {
  const rows = run.checkpoints.map(({ name, step, epoch, size, time, damage }) => tableRow(
    damage
      ? [name, "–", "–", "–", make("span.warning", `damaged: ${damage}`)]
      : [name, figure(step), figure(epoch), size, make("span.muted", date(time))],
  ));
  return rows.length > 0 && table(["Name", "Step", "Epoch", "Size", "Saved"], rows);
}

const charts = new Charts(runs, showIncident);

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  charts.redraw();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.onchange = () => setTheme(prefersDark.matches);
find("#theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
find("#smooth").onchange = ({ target }) => charts.redraw({ smooth: target.checked });
find("#log").onchange = ({ target }) => charts.redraw({ log: target.checked });

const title = runs.length > 3 ? `${runs.length} runs` : runs.map((run) => run.label).join(" vs ");
find("h1").textContent = several ? title : runs[0].facts.name;
document.title = `${find("h1").textContent} · Onward`;
find("#runs").append(...runs.map(overview));
for (const measure of charts.measures) {
  const node = make("div.chart");
  find("#charts").append(make("div.card", make("h3", measure), node));
  charts.attach(node, measure);
}
if (!charts.measures.length) find("#curves").remove();
fillSection("#time", timeBar);
fillSection("#incidents", incidentList);
find("#config").append(configCard());
fillSection("#metrics", metricTable);
fillSection("#checkpoints", checkpointTable);
