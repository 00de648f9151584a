// The page itself. Every text reaches the document as a text node, and never as HTML.

import { loadModel } from "./language_model.js";

const DARKEST_BITS = 16; // The legend in index.html ends at this surprisal.
const MILLISECONDS_BETWEEN_PAINTS = 30;

const byId = (id) => document.getElementById(id);
const form = byId("form");
const output = byId("output");

let model = null;
let state = "loading"; // Then "ready", "running" or "stopping", or "failed" for good.
let selectedToken = null;
const tokenScores = new WeakMap(); // By the element that shows the token.

function setState(newState) {
  state = newState;
  document.body.dataset.state = state;
  // Unlike `disabled`, this leaves the keyboard's focus where it is.
  byId("continue").setAttribute("aria-disabled", state !== "ready");
  byId("surprisal").setAttribute("aria-disabled", state !== "ready");
  byId("stop").setAttribute("aria-disabled", state !== "running");
  output.setAttribute("aria-busy", state === "running");
}

function showError(error) {
  byId("error").textContent = error.message ?? String(error);
  byId("error").hidden = false;
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function span(className, text) {
  const element = document.createElement("span");
  element.className = className;
  element.textContent = text;
  return element;
}

async function start() {
  if (location.protocol === "file:") {
    byId("opened-as-file").hidden = false;
    setState("failed");
    return;
  }
  try {
    model = await loadModel(showProgress);
    forbidConnections();
    const example = model.findMisreadExample();
    byId("misread").hidden = example === undefined;
    byId("misread-example").textContent = example;
    setState("ready");
  } catch (error) {
    showError(error);
    setState("failed");
  }
}

/** Has the browser itself block every connection from now on, before the model reads any text. */
function forbidConnections() {
  const policy = document.createElement("meta");
  policy.httpEquiv = "Content-Security-Policy";
  policy.content = "connect-src 'none'";
  document.head.append(policy);
}

function showProgress(received, expected) {
  const megabytes = (bytes) => (bytes / 1e6).toFixed(1);
  byId("progress").value = received / expected;
  byId("progress-text").textContent =
    received < expected
      ? `Loading ${megabytes(received)} of ${megabytes(expected)} MB`
      : "Starting the model";
}

/** Runs `job` on the typed text, and shows the summary that it returns. */
async function run(job, mode) {
  if (state !== "ready") return;
  setState("running");
  document.body.dataset.mode = mode;
  byId("error").hidden = true;
  byId("status").textContent = "";
  output.replaceChildren();
  selectToken(null);
  byId("result").scrollIntoView({ block: "nearest" });
  try {
    const text = byId("prompt").value;
    const parts = await job(text);
    const unknown = model.countUnknown(text);
    if (unknown > 0) parts.push(`${counted(unknown, "token")} of your text not in the vocabulary`);
    if (state === "stopping") parts.unshift("Stopped");
    byId("status").textContent = parts.join(" · ");
  } catch (error) {
    showError(error);
  }
  setState("ready");
}

function stop() {
  if (state === "running") setState("stopping");
}

/** Yields the items until the user stops. It pauses now and then, so that the page can respond. */
async function* untilStopped(items) {
  let lastPause = 0;
  for await (const item of items) {
    yield item;
    if (performance.now() - lastPause > MILLISECONDS_BETWEEN_PAINTS) {
      await pause();
      lastPause = performance.now();
    }
    if (state === "stopping") return;
  }
}

/** Lets the browser handle events and paint. A timer would crawl while the tab is hidden. */
function pause() {
  return new Promise((resolve) => {
    const channel = new MessageChannel();
    channel.port1.onmessage = resolve;
    channel.port2.postMessage(null);
  });
}

/** Keeps the end of the growing output in view, until the user scrolls up. */
function followOutput(previousTop = 0) {
  if (output.scrollTop < previousTop) return;
  output.scrollTop = output.scrollHeight;
  const top = output.scrollTop;
  if (state !== "ready") requestAnimationFrame(() => followOutput(top));
}

async function continueText(prompt) {
  const settings = {
    maxTokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    topP: byId("top-p").valueAsNumber,
    seed: byId("seed").value === "" ? null : byId("seed").valueAsNumber,
  };
  const written = document.createTextNode("");
  output.append(span("typed", prompt), written);
  followOutput();
  let tokens = 0;
  let started = performance.now();
  for await (const text of untilStopped(model.generate(prompt, settings))) {
    if (text === null) {
      started = performance.now(); // Reading the prompt is no part of the speed.
      continue;
    }
    written.appendData(text);
    tokens += 1;
  }
  const speed = (1000 * tokens) / Math.max(1, performance.now() - started);
  return [counted(tokens, "token"), `${speed.toFixed(speed < 10 ? 1 : 0)} tokens a second`];
}

async function scoreText(text) {
  if (text === "") return ["Type a text first."];
  let tokens = 0;
  let totalBits = 0;
  let unshownBits = 0; // Of tokens without text, such as the first bytes of a character.
  for await (const token of untilStopped(model.score(text))) {
    const isScored = token.logProb !== undefined;
    const bits = isScored ? -token.logProb / Math.LN2 : 0;
    if (isScored) tokens += 1;
    totalBits += bits;
    unshownBits += bits;
    if (token.text !== "") {
      showToken({ ...token, bits: isScored ? unshownBits : null });
      unshownBits = 0;
    }
  }
  if (tokens === 0) return [counted(tokens, "token")];
  const perplexity = 2 ** (totalBits / tokens);
  return [
    counted(tokens, "token"),
    `${totalBits.toFixed(1)} bits`,
    `perplexity ${perplexity.toFixed(1)}`,
  ];
}

function showToken(score) {
  const element = span("token", score.text);
  element.classList.toggle("unknown", score.isUnknown);
  element.classList.toggle("line-end", score.text.startsWith("\n"));
  element.style.setProperty("--surprisal", Math.min(1, (score.bits ?? 0) / DARKEST_BITS));
  element.dataset.bits = score.bits ?? "";
  tokenScores.set(element, score);
  output.append(element);
}

function selectToken(element) {
  selectedToken?.classList.remove("selected");
  selectedToken = element;
  selectedToken?.classList.add("selected");
  if (!element) {
    byId("detail").textContent = "Point at a token, or use the arrow keys.";
    return;
  }
  const { text, bits, isUnknown, expected } = tokenScores.get(element);
  const quoted = (token) => span("quoted", token.replace(/\r?\n/g, "↵"));
  const parts = [quoted(text)];
  if (isUnknown) parts.push(" not in the vocabulary");
  if (bits !== null) parts.push(`${isUnknown ? "," : ""} ${bits.toFixed(1)} bits`);
  if (typeof expected === "string" && expected !== "" && expected.trim() !== text.trim()) {
    parts.push(" · the model expected ", quoted(expected));
  }
  byId("detail").replaceChildren(...parts);
}

function moveSelection(event) {
  const targets = {
    ArrowRight: selectedToken ? selectedToken.nextSibling : output.firstChild,
    ArrowLeft: selectedToken ? selectedToken.previousSibling : output.lastChild,
    Home: output.firstChild,
    End: output.lastChild,
  };
  const target = targets[event.key];
  if (!tokenScores.has(target)) return;
  event.preventDefault();
  selectToken(target);
  target.scrollIntoView({ block: "nearest" });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  run(continueText, "continue");
});
byId("surprisal").addEventListener("click", () => run(scoreText, "surprisal"));
byId("stop").addEventListener("click", stop);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
output.addEventListener("keydown", moveSelection);
output.addEventListener("pointerover", (event) => {
  if (tokenScores.has(event.target)) selectToken(event.target);
});
for (const slider of form.querySelectorAll("[type=range]")) {
  const showValue = () => {
    byId(`${slider.id}-value`).textContent = slider.valueAsNumber.toFixed(2);
  };
  slider.addEventListener("input", showValue);
  showValue();
}

setState("loading");
start();
