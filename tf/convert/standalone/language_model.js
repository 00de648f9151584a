// The two things that the page does with a model: continue a text, and score one.

import { Decoder } from "./decoder.js";
import { Downloads, LIBRARIES } from "./downloads.js";
import { countUnknown, Encoder, makeSubwords } from "./encoder.js";
import { Network } from "./network.js";
import { sample, seededRandom } from "./sampling.js";

const MAX_WEIGHT_BYTES = 2e9; // Browsers have no larger arrays.

/** Downloads and starts the model beside this page. See `Downloads` for `onProgress`. */
export async function loadModel(onProgress) {
  const downloads = new Downloads(onProgress);
  const [shapes, rules] = await Promise.all([
    downloads.json("onnx.json"),
    downloads.json("text_rules.json"),
  ]);
  if (shapes.bytes["weights.bin"] > MAX_WEIGHT_BYTES) {
    throw new Error("A browser can run up to 2 GB of weights. Use generate.py for this model.");
  }
  const download = async ([url, bytes]) => [url, await downloads.bytes({ url, bytes })];
  const [runtime, webAssembly, subwords, ...files] = await Promise.all([
    downloads.module(LIBRARIES.runtime),
    downloads.bytes(LIBRARIES.webAssembly),
    rules.kind === "bpe" ? loadSubwords(downloads) : null,
    ...Object.entries(shapes.bytes).map(download),
  ]);
  runtime.env.wasm.wasmBinary = webAssembly;
  runtime.env.wasm.numThreads = 1; // More need headers that a static host does not send.
  const network = await Network.create(runtime, shapes, Object.fromEntries(files));
  return new LanguageModel(network, new Encoder(rules, subwords), rules);
}

async function loadSubwords(downloads) {
  const [library, definition] = await Promise.all([
    downloads.module(LIBRARIES.tokenizers),
    downloads.json("tokenizer.json"),
  ]);
  return makeSubwords(library.Tokenizer, definition);
}

/** A network with the rules of its text. It works on one text at a time. */
export class LanguageModel {
  #network;
  #encoder;
  #rules;

  constructor(network, encoder, rules) {
    this.#network = network;
    this.#encoder = encoder;
    this.#rules = rules;
  }

  /** Returns an example text that this page tokenizes differently from Python, if there is one. */
  findMisreadExample() {
    const isMisread = ([text, ids]) => `${knownIds(this.#encoder.encode(text))}` !== `${ids}`;
    return this.#rules.examples.find(isMisread)?.[0];
  }

  /** Returns how many tokens of `text` the vocabulary lacks. */
  countUnknown(text) {
    return countUnknown(this.#encode(text));
  }

  /** Yields the text that each new token adds. While it reads a long prompt, it yields nulls. */
  async *generate(prompt, { maxTokens, temperature, topP, seed }) {
    const rules = this.#rules;
    // A subword includes the space before it. So a last space is left for the first new token.
    const owesASpace = prompt.endsWith(" ") && rules.space_ids.length > 0;
    const promptIds = knownIds(this.#encode(owesASpace ? prompt.slice(0, -1) : prompt));
    const decoder = new Decoder(rules);
    for (const id of promptIds) decoder.push(id);
    let hasItsSpace = owesASpace || (rules.kind === "word" && /\s$/.test(prompt));

    const earlierIds = [...rules.start_ids, ...promptIds];
    let id = earlierIds.pop();
    this.#network.reset();
    for (const segment of this.#network.segments(earlierIds)) {
      await this.#network.read(segment);
      yield null;
    }

    const random = seed === null ? Math.random : seededRandom(seed);
    for (let count = 0; count < maxTokens; count++) {
      const [logProbs] = await this.#network.predict([id]);
      const allowed = this.#withoutBanned(logProbs, id, decoder, owesASpace && count === 0);
      id = sample(allowed, temperature, topP, random);
      if (id === null || id === rules.document_end_id) return;
      const text = decoder.push(id);
      yield hasItsSpace ? text.replace(/^ /, "") : text;
      hasItsSpace &&= text === "";
    }
  }

  /**
   * Yields `{ text, logProb, isUnknown, expected }` for each token of `text`. `expected` is the
   * token that the model found likeliest there. A token that cannot be scored has no `logProb`.
   */
  async *score(text) {
    const rules = this.#rules;
    const tokens = this.#encode(text);
    const predictions = this.#predictions(knownIds(tokens));
    const decoder = new Decoder(rules);
    for (const { id, isUnknown, text: asTyped } of tokens) {
      if (id === null) {
        yield { text: rules.kind === "word" ? ` ${asTyped}` : asTyped, isUnknown };
        continue;
      }
      const logProbs = (await predictions.next()).value;
      const decoded = decoder.push(id);
      yield {
        text: isUnknown ? decoded.replace(/\S+/, () => asTyped) : decoded,
        logProb: logProbs[id],
        isUnknown,
        expected: rules.spellings[sample(logProbs, 0)],
      };
    }
  }

  /** Yields the distribution from which each of `ids` was to be predicted. */
  async *#predictions(ids) {
    const startIds = this.#rules.line_start_ids;
    this.#network.reset();
    if (startIds.length > 1) await this.#network.read(startIds.slice(0, -1));
    for (const segment of this.#network.segments([startIds.at(-1), ...ids.slice(0, -1)])) {
      yield* await this.#network.predict(segment);
    }
  }

  #encode(text) {
    // A text box has no carriage returns, but the model's corpus may have had them.
    return this.#encoder.encode(text.replaceAll("\n", this.#rules.line_end));
  }

  /** Keeps only the tokens that write valid text, as the model's corpus has it. */
  #withoutBanned(logProbs, previousId, { unfinished }, needsSpace) {
    const rules = this.#rules;
    if (unfinished.length > 0) {
      return only(logProbs, rules.continuation_ids[`${unfinished[0]},${unfinished.length}`] ?? []);
    }
    const allowed = needsSpace ? only(logProbs, rules.space_ids) : logProbs;
    for (const id of rules.banned_ids) allowed[id] = -Infinity;
    if (previousId === rules.document_end_id) allowed[previousId] = -Infinity; // None is empty.
    return allowed;
  }
}

function knownIds(tokens) {
  return tokens.map((token) => token.id).filter((id) => id !== null);
}

function only(logProbs, ids) {
  const kept = new Float64Array(logProbs.length).fill(-Infinity);
  for (const id of ids) kept[id] = logProbs[id];
  return kept;
}
