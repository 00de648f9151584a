// Runs the page's modules in Node.js. It reads a job as JSON, and prints the result as JSON.

import { readFileSync } from "node:fs";
import { Tokenizer } from "@huggingface/tokenizers";
import { Decoder } from "../../tf/convert/standalone/decoder.js";
import { Encoder, makeSubwords } from "../../tf/convert/standalone/encoder.js";
import { LanguageModel } from "../../tf/convert/standalone/language_model.js";
import { Network } from "../../tf/convert/standalone/network.js";
import { sample, seededRandom } from "../../tf/convert/standalone/sampling.js";

async function loadFolder(folder) {
  const runtime = await import("onnxruntime-web");
  runtime.env.wasm.numThreads = 1;
  const read = (name) => readFileSync(`${folder}/${name}`);
  const shapes = JSON.parse(read("onnx.json"));
  const rules = JSON.parse(read("text_rules.json"));
  const files = Object.fromEntries(Object.keys(shapes.bytes).map((name) => [name, read(name)]));
  const network = await Network.create(runtime, shapes, files);
  const hasSubwords = rules.kind === "bpe";
  const subwords = hasSubwords && makeSubwords(Tokenizer, JSON.parse(read("tokenizer.json")));
  return new LanguageModel(network, new Encoder(rules, subwords), rules);
}

async function collect(items) {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

const JOBS = {
  /** Has each model continue its prompts greedily, and score the last of them. */
  async run_models({ models, max_tokens }) {
    const settings = { maxTokens: max_tokens, temperature: 0, topP: 1, seed: null };
    const results = {};
    for (const [name, [folder, prompts]] of Object.entries(models)) {
      const model = await loadFolder(folder);
      const continuations = {};
      for (const prompt of prompts) {
        continuations[prompt] = (await collect(model.generate(prompt, settings))).join("");
      }
      const scores = await collect(model.score(prompts.at(-1)));
      results[name] = {
        continuations,
        log_probs: scores.map((token) => token.logProb).filter((value) => value !== undefined),
        misread_example: model.findMisreadExample() ?? null,
      };
    }
    return results;
  },

  encode({ rules, definition, texts }) {
    const encoder = new Encoder(rules, definition && makeSubwords(Tokenizer, definition));
    const idsOf = (text) => encoder.encode(text).map((token) => token.id);
    return texts.map((text) => idsOf(text).filter((id) => id !== null));
  },

  decode({ rules, sequences }) {
    return sequences.map((ids) => {
      const decoder = new Decoder(rules);
      return ids.map((id) => decoder.push(id));
    });
  },

  sample({ log_probs, temperature, top_p, count }) {
    const random = seededRandom(0);
    const draw = () => sample(Float64Array.from(log_probs), temperature, top_p, random);
    return Array.from({ length: count }, draw);
  },
};

const job = JSON.parse(readFileSync(0, "utf8"));
process.stdout.write(JSON.stringify(await JOBS[job.name](job)));
