// Turns text into ids, in the way that the model's training text was tokenized.

import { splitPunctuation } from "./wikitext.js";

// biome-ignore lint/suspicious/noControlCharactersInRegex: Python splits words at these too.
const WORD = /[^\p{White_Space}\x1c-\x1f]+/gu;
const LINE = /[^\n]*\n|[^\n]+/g;

export class Encoder {
  #rules;
  #ids;
  #subwords;

  /** `rules` is text_rules.json. Only a model of subwords needs the tokenizer `subwords`. */
  constructor(rules, subwords) {
    this.#rules = rules;
    this.#ids = new Map(rules.tokens.map((token, id) => [token, id]));
    this.#subwords = subwords;
  }

  /**
   * Returns the tokens of `text`, each as `{ id, isUnknown, text }`.
   *
   * A token that the vocabulary lacks has the id of <unk>, or null if the model has no <unk>.
   */
  encode(text) {
    const rules = this.#rules;
    // An accented letter may be one character or two. It must be as the corpus had it.
    let tokens = this.#lookUp(rules.normal_form ? text.normalize(rules.normal_form) : text);
    if (countUnknown(tokens) > 0 && !rules.normal_form) {
      const composed = this.#lookUp(text.normalize("NFC"));
      if (countUnknown(composed) <= countUnknown(tokens)) tokens = composed;
    }
    if (countUnknown(tokens) > 0 && rules.holds_ids) {
      throw new Error("The text must be this model's token ids, with spaces between them.");
    }
    if (!rules.lines_are_documents || rules.eos_id === null) return tokens;
    const documentEnd = { id: rules.document_end_id, isUnknown: false, text: "" };
    return tokens.flatMap((token) => (token.id === rules.eos_id ? [token, documentEnd] : [token]));
  }

  #lookUp(rawText) {
    const rules = this.#rules;
    let text = rules.lower_case ? rawText.toLowerCase() : rawText;
    for (const [pattern, replacement] of rules.replacements) {
      text = text.replace(new RegExp(pattern, "gu"), replacement);
    }
    if (this.#subwords) {
      return (text.match(LINE) ?? [])
        .flatMap((line) => this.#subwords.encode(line, { add_special_tokens: false }).ids)
        .map((id) => ({
          id: id ?? null,
          isUnknown: (id ?? null) === rules.unk_id,
          text: "\ufffd",
        }));
    }
    return this.#split(text).map((token) => ({
      id: this.#ids.get(token) ?? rules.unk_id,
      isUnknown: !this.#ids.has(token),
      text: rules.kind === "byte" ? "\ufffd" : token,
    }));
  }

  #split(text) {
    const { kind, splits_punctuation, marks_joins } = this.#rules;
    if (kind === "char") return [...text];
    if (kind === "byte") return Array.from(new TextEncoder().encode(text), String);
    const words = text.match(WORD) ?? [];
    return splits_punctuation ? splitPunctuation(words, this.#ids, marks_joins) : words;
  }
}

export function countUnknown(tokens) {
  return tokens.filter((token) => token.isUnknown).length;
}

/** Returns the library's tokenizer for the content of a tokenizer.json. */
export function makeSubwords(Tokenizer, definition) {
  return new Tokenizer({ ...definition, pre_tokenizer: repaired(definition.pre_tokenizer) }, {});
}

/** Rewrites two common steps of pre-tokenization, which the library does not run as Python's does. */
function repaired(step) {
  const splitInto = (Regex) => ({ type: "Split", pattern: { Regex }, invert: true });
  switch (step?.type) {
    case "Sequence":
      return { ...step, pretokenizers: step.pretokenizers.map(repaired) };
    case "Whitespace": {
      // The library knows only the letters of ASCII.
      const letter = String.raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}`;
      return splitInto(String.raw`[${letter}]+|[^${letter}\s]+`);
    }
    case "Metaspace": {
      // The library marks the spaces, but does not split at them.
      const words = splitInto(`${step.replacement}?[^${step.replacement}]*`);
      return step.split === false ? step : { type: "Sequence", pretokenizers: [step, words] };
    }
    default:
      return step;
  }
}
