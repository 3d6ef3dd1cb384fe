// Draws /status. Everything from the server goes into the page as text, never as markup.

const REFRESH_MS = 1000;
const TARGETS = { ttft_s: "first token", tpot_s: "each token", max_gap_s: "worst gap", completion_s: "completion" };
const PLOT = { width: 520, height: 190, left: 56, right: 12, top: 18, bottom: 34 };
const SVG_TAGS = new Set(["svg", "path", "line", "circle", "text"]);

const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
let key = ""; // Kept only for as long as the page is open.

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function time(seconds) {
  if (seconds == null) return "–";
  return seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${Number(seconds.toPrecision(3))} s`;
}

function table(columns, rows) {
  if (!rows.length) return make("p", { class: "faint" }, "None yet.");
  const line = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  return make("table", {}, line("th", columns), ...rows.map((cells) => line("td", cells)));
}

function gauge(label, share) {
  const bar = make("meter", { value: share, low: 0.8, high: 0.999, optimum: 0 });
  return make("div", {}, label, bar);
}

function againstTarget(seconds, target) {
  if (target == null) return make("span", { class: "faint" }, time(seconds));
  const label = make("span", { class: seconds > target ? "bad" : "" }, `${time(seconds)} / ${time(target)}`);
  return gauge(label, (seconds ?? 0) / target);
}

function routeRow({ name, class: trafficClass, targets, last_minute: recent }) {
  const isMet = 100 * recent.attainment >= targets.percentile;
  const good = recent.requests ? make("span", { class: isMet ? "good" : "bad" }, percent(recent.attainment)) : "–";
  const latencies = Object.keys(TARGETS).map((target) => againstTarget(recent[target], recent.targets[target]));
  const goodput = recent.good_tokens_per_second.toFixed(0);
  return [name, trafficClass, recent.requests, recent.refused, good, goodput, ...latencies];
}

// A step's time against the tokens that a worker computes in each second of steps.
function frontierPlot(pool, tpotS) {
  const tallest = 2 * Math.max(tpotS ?? 0, pool.step_s ?? 0, 2 * pool.frontier[0].step_s);
  const shown = pool.frontier.filter((point) => point.step_s <= tallest);
  const curve = shown.map((point) => [point.batch_size / point.step_s, point.step_s]);
  const now = pool.step_s && [pool.tokens_per_second / (pool.busy * pool.workers), pool.step_s];
  const widest = 1.1 * Math.max(curve.at(-1)[0], now ? now[0] : 0);

  const floor = PLOT.height - PLOT.bottom;
  const edge = PLOT.width - PLOT.right;
  const x = (rate) => PLOT.left + (rate / widest) * (edge - PLOT.left);
  const y = (seconds) => floor - (seconds / tallest) * (floor - PLOT.top);
  const label = (text, atX, atY, anchor) => make("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const plot = make(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": `The ${pool.role} pool's frontier` },
    make("path", { class: "axis", d: `M${PLOT.left},${PLOT.top} V${floor} H${edge}` }),
    make("path", { class: "frontier", d: `M${curve.map(([rate, s]) => `${x(rate)},${y(s)}`).join(" L")}` }),
    label("step time", PLOT.left, PLOT.top - 7, "middle"),
    label("tokens/s while a worker is busy", (PLOT.left + edge) / 2, floor + 30, "middle"),
  );
  for (const part of [0, 0.5, 1]) {
    plot.append(label(time(part * tallest), PLOT.left - 6, y(part * tallest) + 4, "end"));
    plot.append(label(Math.round(part * widest), x(part * widest), floor + 14, part < 1 ? "middle" : "end"));
  }
  if (tpotS) {
    plot.append(make("line", { class: "target", x1: PLOT.left, x2: edge, y1: y(tpotS), y2: y(tpotS) }));
    plot.append(label("tightest per-token target", PLOT.left + 6, y(tpotS) - 5, "start"));
  }
  if (now) plot.append(make("circle", { class: "now", cx: x(now[0]), cy: y(now[1]), r: 6 }));
  return plot;
}

function poolCard(pool, tpotS) {
  const scales = pool.max_workers > pool.min_workers;
  const facts = [
    `${pool.workers} running${scales ? ` (${pool.min_workers} to ${pool.max_workers})` : ""}`,
    `${pool.demand.toFixed(1)} needed`,
    `${percent(pool.busy)} busy`,
    `batch ${pool.batch_size?.toFixed(1) ?? "–"}`,
    `knee ${pool.knee.toFixed(0)}`,
  ];
  const title = make("h3", {}, `${pool.role} `, make("small", {}, facts.join(" · ")));
  return make("div", {}, title, frontierPlot(pool, tpotS));
}

function workerRow(worker) {
  const used = worker.kv_blocks_used / worker.kv_blocks_total;
  const name = worker.draining ? `${worker.id} (draining)` : worker.id;
  return [name, worker.host, worker.running, worker.waiting, gauge(percent(used), used)];
}

function laneRow({ name, paused, open, waiting, prefilling }) {
  return [paused ? `${name} (paused)` : name, waiting, prefilling, open - waiting - prefilling];
}

function pairRow(pair) {
  return [pair.from, pair.to, pair.transport, pair.transfers, (pair.bytes_per_second / 1e6).toFixed(0)];
}

function draw(status) {
  const routers = status.routers.map((router) => `${router.id} (policy ${router.policy_hash})`);
  const facts = [status.model, status.exact ? "exact" : "not exact", `${status.workers_lost} workers lost`];
  byId("summary").textContent = [...facts, ...routers].join(" · ");
  notify(status.outage ?? (status.refused_edit && `An edit of the policy was refused. ${status.refused_edit}`));

  const fill = (id, columns, rows) => byId(id).replaceChildren(table(columns, rows));
  const routeColumns = ["route", "class", "requests", "refused", "good", "good tokens/s", ...Object.values(TARGETS)];
  fill("routes", routeColumns, status.routes.map(routeRow));
  fill("workers", ["worker", "host", "running", "waiting", "KV in use"], status.workers.map(workerRow));
  fill("lanes", ["class", "waiting", "prefilling", "decoding"], status.classes.map(laneRow));
  fill("transfers", ["from", "to", "by", "transfers", "MB/s"], status.pairs.map(pairRow));

  const tpots = status.routes.map((route) => route.targets.tpot_s).filter(Boolean);
  const tpotS = tpots.length ? Math.min(...tpots) : null;
  byId("pools").replaceChildren(...status.pools.map((pool) => poolCard(pool, tpotS)));

  const names = status.routes.map((route) => route.name);
  if (names.join() !== [...byId("route").options].map((option) => option.value).join()) {
    byId("route").replaceChildren(...names.map((name) => new Option(name, name, false, name === "interactive")));
  }
}

function notify(message) {
  byId("notice").hidden = !message;
  byId("notice").textContent = message || "";
}

function call(path, options) {
  return fetch(path, { ...options, headers: key ? { authorization: `Bearer ${key}` } : {} });
}

async function refresh() {
  try {
    const response = await call("status", { signal: AbortSignal.timeout(5 * REFRESH_MS) });
    const needsKey = response.status === 401;
    byId("sign-in").hidden = !needsKey;
    document.querySelector("main").hidden = needsKey;
    if (needsKey) notify(key && "That key is not known here.");
    else draw(await response.json());
  } catch (error) {
    notify(`No status came (${error.message}). The figures below are old.`);
  }
  setTimeout(refresh, REFRESH_MS);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

async function ask(prompt, route) {
  const sentAt = performance.now();
  const messages = [{ role: "user", content: prompt }];
  const body = JSON.stringify({ messages, stream: true, temperature: 0.3, max_tokens: 200 });
  const response = await call(`routes/${encodeURIComponent(route)}/v1/chat/completions`, { method: "POST", body });
  if (!response.ok) throw new Error((await response.json()).error.message);
  for await (const event of eventsOf(response)) {
    if (event.error) throw new Error(event.error.message);
    byId("timing").textContent ||= `first token in ${time((performance.now() - sentAt) / 1000)}`;
    byId("answer").append(event.choices[0]?.delta.content ?? "");
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
});

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  byId("answer").textContent = byId("timing").textContent = "";
  byId("send").disabled = true;
  await ask(byId("prompt").value, byId("route").value).catch((error) => {
    byId("answer").append(make("span", { class: "bad" }, error.message));
  });
  byId("send").disabled = false;
});

refresh();
