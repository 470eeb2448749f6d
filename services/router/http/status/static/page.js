// Polls the router, and shows what it says of the chosen model.

import { bar, breakdown, lineChart } from "./charts.js";
import { chatWith } from "./chat.js";
import { KeyNeeded, clock, count, duration, element, find, percent, request } from "./common.js";
import { updateExperts } from "./experts.js";

const POLL_MS = 2000;
const ROLES = ["worker", "router", "tokenizer", "detokenizer"];
const TONES = { serving: "good", member: "plain", refusal: "plain", unreachable: "bad", mismatched: "bad", error: "bad" };

const percentiles = (name) => Object.fromEntries(["p50", "p95", "p99"].map((rank) => [`${name}_${rank}`, rank]));
const charts = [
  lineChart(find("#throughput"), { output_tokens_per_s: "output" }, count, 10),
  lineChart(find("#queue"), { running: "running", waiting: "waiting" }, count, 2),
  lineChart(find("#first-token"), percentiles("first_token"), duration, 0.01),
  lineChart(find("#between-tokens"), percentiles("between_tokens"), duration, 0.002),
];
let [chosen, timer, polls] = [null, 0, 0];

const state = (name) => element("span", `state ${TONES[name] ?? ""}`, name);
const note = (text) => element("span", "note", text);

// Leaves the children alone if they would not change, which keeps the focus and any selected text.
function fill(selector, children) {
  const [target, draft] = [find(selector), element("div", "", ...children)];
  if (target.innerHTML !== draft.innerHTML) target.replaceChildren(...children);
}

function showConnection(text, tone) {
  Object.assign(find("#connection"), { textContent: text, className: `state ${tone}` });
  find("main").classList.toggle("stale", tone !== "good");
}

function modelButton(name) {
  const button = element("button", "", name);
  button.setAttribute("aria-pressed", name === chosen);
  button.onclick = () => {
    chosen = name;
    poll();
  };
  return button;
}

function tiles(history = [], sources = {}) {
  const now = history.at(-1) ?? {};
  const prompts = Object.values(sources).reduce((sum, each) => sum + each, 0);
  return Object.entries({
    "Output tok/s": count(now.output_tokens_per_s),
    "Requests/s": count(now.requests_per_s),
    Running: count(now.running),
    Waiting: count(now.waiting),
    "First token, p50": duration(history.findLast((point) => point.first_token_p50)?.first_token_p50),
    "Cache hits": percent(prompts ? 1 - sources.computed / prompts : null),
  }).map(([label, value]) => element("div", "card", note(label), element("b", "", value)));
}

function memberRow(member) {
  const cell = (label, value) => {
    const node = element("td", "", value ?? "");
    if (value != null) node.dataset.label = label;
    return node;
  };
  const isWorker = member.role === "worker";
  const mode = isWorker && member.disaggregation_mode !== "null" ? `, ${member.disaggregation_mode}` : "";
  const usage = isWorker ? [element("div", "meter", bar([["c0", member.token_usage]]), percent(member.token_usage))] : [];
  return element(
    "tr",
    "",
    element("td", "", member.id, note((member.address.startsWith("unix:") ? "" : member.address) + mode)),
    element("td", "", state(member.state === "serving" && member.paused ? "paused" : member.state), note(member.reason ?? "")),
    cell("weights", member.weight_version),
    cell("in flight", member.in_flight),
    cell("waiting", member.waiting),
    element("td", "", ...usage),
  );
}

function eventRow(event) {
  const heading = element("div", "row", state(event.kind), note((event.count > 1 ? `${event.count} times, last at ` : "") + clock(event.time)));
  return element("li", "", heading, element("div", "", event.message), note(event.id && `request ${event.id}`));
}

function show({ version, models, model, problem, members, events }) {
  chosen = model?.name ?? null;
  chatWith(chosen);
  find("#version").textContent = version;
  Object.assign(find("#problem"), { textContent: problem, hidden: !problem });
  fill("#models", models.map(modelButton));
  fill("#tiles", tiles(model?.history, model?.prompt_sources));
  for (const chart of charts) chart(model?.history ?? []);
  const versions = (model?.versions ?? []).map((each) => `${each.weight_version} (${each.model_path}): ${percent(each.share)} of new requests`);
  fill("#versions", versions.length > 1 ? [versions.join("\n")] : []);
  members.sort((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role));
  fill("#members", members.map(memberRow));
  const tiers = Object.entries(model?.cache ?? {});
  fill("#cache-use", tiers.flatMap(([tier, { tokens, ...pages }]) => [note(`${tier}: ${count(tokens)} tokens`), ...breakdown(pages)]));
  fill("#cache-hits", breakdown(model?.prompt_sources ?? {}));
  fill("#events", events.map(eventRow));
}

async function poll() {
  clearTimeout(timer);
  const number = ++polls; // A poll that was overtaken, as by a click on another model, gives way.
  try {
    const data = await (await request(`status/data?${new URLSearchParams({ model: chosen ?? "" })}`)).json();
    if (number !== polls) return;
    [find("#login").hidden, find("main").hidden] = [true, false];
    show(data);
    showConnection("live", "good");
    await updateExperts(data.model?.workers ?? []);
  } catch (error) {
    if (error instanceof KeyNeeded) return askForKey(error);
    showConnection("no answer from the router", "bad");
    Object.assign(find("#problem"), { textContent: error.message, hidden: false });
    find("main").hidden = false;
  }
  if (number === polls && !document.hidden) timer = setTimeout(poll, POLL_MS);
}

function askForKey(error) {
  if (sessionStorage.getItem("key")) find("#login-note").textContent = error.message;
  sessionStorage.removeItem("key");
  [find("#login").hidden, find("main").hidden] = [false, true];
  showConnection("locked", "");
  find("#key").focus();
}

find("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", find("#key").value.trim());
  find("#key").value = "";
  poll();
};
document.onvisibilitychange = () => document.hidden || poll();
poll();
