// One chart for each measure, with a curve for each run and loader. All charts zoom together.
"use strict";

const DASHES = ["solid", "dot", "dash", "dashdot"];
const FEW_POINTS = 60;
const MOST_LABELS = 6;

const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const seriesColour = (index) => `--series-${index % 8}`;

// Plotly reads tags and entities in every label.
const literal = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function incidentColour(kind) {
  if (["changed", "stopped", "requeued", "machines"].includes(kind)) return "--muted";
  return /^(skipped|out of memory)/.test(kind) ? "--warn" : "--bad";
}

const parentOf = (runs, { facts }) =>
  runs.find((other) => other.facts !== facts && other.facts.created === facts.parent?.created);
const parentLabel = (runs, run) => parentOf(runs, run)?.label ?? run.facts.parent.name;

// The part of a curve from its last point before a step.
function tail(step, { x, y }) {
  const first = Math.max(x.findLastIndex((each) => each < step), 0);
  return { x: x.slice(first), y: y.slice(first) };
}

class Charts {
  constructor(runs, onIncident) {
    this.runs = runs;
    this.onIncident = onIncident;
    this.loaders = [...new Set(runs.flatMap((run) => run.curves.map((curve) => curve.loader)))];
    this.measures = [...new Set(runs.flatMap((run) => run.curves.map((curve) => curve.measure)))];
    this.options = { smooth: true, log: false };
    const ends = runs.flatMap((run) => [
      run.facts.step,
      ...run.curves.flatMap((curve) => [curve.figures.last_step ?? 0, curve.nonfinite.at(-1) ?? 0]),
      ...run.incidents.map((incident) => incident.step ?? 0),
    ]);
    const lastStep = ends.reduce((a, b) => Math.max(a, b), 1);
    this.allSteps = [-0.01 * lastStep, 1.01 * lastStep];
    this.range = null;
    this.drawn = new Map();
  }

  // A run may have hundreds of measures, so each chart waits until it is nearly in view.
  attach(node, measure) {
    const watcher = new IntersectionObserver((entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      watcher.disconnect();
      this.drawn.set(node, measure);
      this.draw(node, measure);
      node.on("plotly_relayout", (change) => this.zoom(node, change));
      node.on("plotly_click", ({ points }) => {
        const mark = points.find((point) => point.customdata);
        if (mark) this.onIncident(mark.customdata);
      });
    }, { rootMargin: "1500px" });
    watcher.observe(node);
  }

  redraw(options = {}) {
    Object.assign(this.options, options);
    this.drawn.forEach((measure, node) => this.draw(node, measure));
  }

  zoom(source, change) {
    if (change["xaxis.autorange"]) this.range = null;
    else if ("xaxis.range[0]" in change) this.range = [...source.layout.xaxis.range];
    else return;
    this.drawn.forEach((measure, node) => node !== source && this.draw(node, measure));
  }

  draw(node, measure) {
    const traces = [];
    const marks = [];
    const forks = [];
    const here = this.runs.flatMap((run) => run.curves.filter((curve) => curve.measure === measure));
    const loaders = this.loaders.filter((loader) => here.some((curve) => curve.loader === loader));
    this.runs.forEach((run, number) => {
      const curves = run.curves.filter((curve) => curve.measure === measure);
      traces.push(...curves.flatMap((curve) => this.curveTraces(run, number, curve, loaders)));
      if (curves.length) marks.push(...this.marks(run, number));
      if (curves.length && run.facts.parent) forks.push(this.fork(run, number));
    });
    Plotly.react(node, [...traces, this.markTrace(marks)], this.layout(marks, forks), {
      responsive: true,
      displayModeBar: false,
      showTips: false,
      doubleClick: "autosize",
    });
  }

  curveTraces(run, number, curve, loaders) {
    const loader = this.loaders.indexOf(curve.loader);
    const isAlone = this.runs.length === 1;
    const color = colourOf(seriesColour(isAlone ? loader : number));
    const dash = isAlone ? "solid" : DASHES[loaders.indexOf(curve.loader) % DASHES.length];
    const name = literal(isAlone ? curve.loader || curve.name : `${run.label} ${curve.loader}`);
    const shared = { name, legendgroup: name, mode: "lines", line: { color, dash, width: 2 } };
    const hovertemplate = "%{y:.5~g} at step %{x:,}";
    // What a fork shares with a parent on this page is drawn once, in the parent's colour.
    const own = (points) => parentOf(this.runs, run) ? tail(run.facts.parent.step, points) : points;
    const traces = [{ ...shared, ...own(curve.points), hovertemplate }];
    if (curve.means && this.options.smooth) {
      Object.assign(traces[0], { line: { color, width: 1 }, opacity: 0.3, showlegend: false });
      traces.push({ ...shared, ...own(curve.means), hoverinfo: "skip" });
    } else if (curve.means) {
      traces[0].line = { color, width: 1 };
    } else if (curve.points.x.length <= (isAlone ? FEW_POINTS : 2)) {
      Object.assign(traces[0], { mode: "lines+markers", marker: { color, size: 4 } });
    }
    if (curve.nonfinite.length) {
      traces.push({
        ...shared,
        x: curve.nonfinite,
        y: curve.nonfinite.map(() => 0.03),
        yaxis: "y2",
        mode: "markers",
        marker: { color, symbol: "x", size: 7 },
        showlegend: false,
        hovertemplate: "not finite at step %{x:,}",
      });
    }
    return traces;
  }

  marks(run, number) {
    const isAlone = this.runs.length === 1;
    return run.incidents.flatMap(({ step, kind, cause }, place) => step === null ? [] : {
      step,
      id: `incident-${number}-${place}`,
      colour: colourOf(isAlone ? incidentColour(kind) : seriesColour(number)),
      text: `<b>${kind}</b> at step ${step.toLocaleString("en")}<br>${literal(cause.slice(0, 70))}`,
    });
  }

  fork(run, number) {
    const isAlone = this.runs.length === 1;
    return {
      step: run.facts.parent.step,
      colour: colourOf(isAlone ? "--text" : seriesColour(number)),
      text: literal(isAlone ? `forked from ${parentLabel(this.runs, run)}` : `${run.label} forks`),
    };
  }

  markTrace(marks) {
    return {
      x: marks.map((mark) => mark.step),
      y: marks.map(() => 1),
      cliponaxis: false,
      text: marks.map((mark) => mark.text),
      customdata: marks.map((mark) => mark.id),
      name: "incidents",
      yaxis: "y2",
      mode: "markers",
      marker: { symbol: "triangle-down", size: 10, color: marks.map((mark) => mark.colour) },
      showlegend: false,
      hovertemplate: "%{text}<extra></extra>",
    };
  }

  layout(marks, forks) {
    const [line, muted] = [colourOf("--line"), colourOf("--muted")];
    const axis = { gridcolor: line, linecolor: line, zeroline: false, automargin: true };
    const { log } = this.options;
    const upright = (step, opacity, style) =>
      ({ type: "line", layer: "below", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, opacity, line: style });
    return {
      margin: { l: 44, r: 6, t: 6, b: 24 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: muted },
      hovermode: "closest",
      hoverdistance: 40,
      hoverlabel: {
        bgcolor: colourOf("--card"),
        bordercolor: muted,
        font: { color: colourOf("--text") },
        namelength: -1,
      },
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1.04, yanchor: "bottom" },
      xaxis: {
        ...axis,
        title: { text: "step", standoff: 4 },
        showgrid: false,
        showline: true,
        ...(this.range ? { range: [...this.range] } : { autorange: true }),
        autorangeoptions: { minallowed: this.allSteps[0], maxallowed: this.allSteps[1] },
      },
      yaxis: { ...axis, type: log ? "log" : "linear", exponentformat: "e" },
      // Incidents and non-finite values have no height, so they get an axis of their own.
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      shapes: [
        ...(marks.length > FEW_POINTS ? [] : marks).map(({ step, colour }) =>
          upright(step, 0.45, { color: colour, width: 1, dash: "dot" })),
        ...forks.map(({ step, colour }) => upright(step, 0.8, { color: colour, width: 1.5, dash: "dash" })),
      ],
      annotations: forks.slice(0, MOST_LABELS).map(({ step, colour, text }, place) => ({
        text,
        x: step,
        yref: "paper",
        y: 0.96 - 0.07 * place,
        xanchor: step > 0.7 * this.allSteps[1] ? "right" : "left",
        yanchor: "top",
        showarrow: false,
        font: { color: colour },
        bgcolor: colourOf("--card"),
      })),
    };
  }
}
