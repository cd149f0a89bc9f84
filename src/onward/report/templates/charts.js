// Draws each chart with plotly.js, in the colours of page.css.
function drawChart(plot, { traces, marks, xLabel, yAxis, rules = [] }) {
  const style = getComputedStyle(plot);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const data = traces.map((trace) => {
    const color = colour(`series-${trace.colour % 10}`);
    const line = { ...trace.line, color, width: 1.5 };
    return { ...trace, line, marker: { color, size: 5 }, fillcolor: `${color}cc`, cliponaxis: "range" in yAxis };
  });
  data.push({
    x: marks.map((mark) => mark.x),
    y: marks.map((mark) => mark.y),
    mode: "markers",
    marker: { symbol: "circle-open", size: 8, color: colour("bad"), line: { width: 2 } },
    hoverinfo: "skip",
    cliponaxis: false,
  });
  const annotations = marks.filter((mark) => mark.text).map((mark) => ({
    ...mark,
    y: yAxis.type === "log" ? Math.log10(mark.y) : mark.y,
    yshift: 14,
    showarrow: false,
    font: { color: colour("bad"), weight: 600, shadow: `0 0 3px ${colour("card")}` },
  }));
  const shapes = rules.map((group) => ({
    type: "path",
    path: group.x.map((x) => `M${x},0L${x},1`).join(""),
    yref: "paper",
    layer: "below",
    line: { color: colour(`series-${group.colour % 10}`), width: 1.5, dash: "2px,3px" },
  }));
  const axis = { gridcolor: colour("rule"), zeroline: false, automargin: true, nticks: 7, ticklabelstandoff: 4 };
  const values = traces.flatMap((trace) => trace.y);
  const isTiny = values.some(Boolean) && values.every((y) => Math.abs(y) < 1e-3);
  const yNumbers = {
    hoverformat: ".6~g",
    tickformat: isTiny ? ".4~e" : "",
    labelalias: { "0e+0": "0" },
    minorloglabels: "complete",
  };
  const layout = {
    annotations,
    shapes,
    xaxis: { ...axis, title: { text: xLabel, standoff: 4, font: { size: 12 } }, linecolor: colour("faint") },
    yaxis: { ...axis, ...yAxis, ...yNumbers },
    font: { family: style.fontFamily, size: 12, color: colour("faint") },
    margin: { t: 24, r: 12, b: 40, l: 46 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    hovermode: traces.length > 10 ? "closest" : "x",
    hoverlabel: { namelength: -1 },
    showlegend: false,
  };
  const buttons = [["zoom2d", "pan2d", "autoScale2d", "resetScale2d"]];
  Plotly.newPlot(plot, data, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
}

function drawCharts() {
  for (const source of document.querySelectorAll("script.figure")) {
    drawChart(source.previousElementSibling, JSON.parse(source.textContent));
  }
}

drawCharts();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
