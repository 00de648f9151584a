// Turns ids into text, one at a time. It holds a character back until its last byte comes.

export class Decoder {
  /** The bytes that are held back. */
  unfinished = [];

  #rules;
  #joinsNextIds;
  #isJoined; // No space may come before the next token.
  #inQuotes = false;
  #closedALine = false;

  /** `rules` is text_rules.json. */
  constructor(rules) {
    this.#rules = rules;
    this.#joinsNextIds = new Set(rules.joins_next_ids);
    this.#isJoined = rules.starts_joined;
  }

  /** Returns the text that `id` completes. */
  push(id) {
    const spelling = this.#spelling(id);
    const added = typeof spelling === "string" ? new TextEncoder().encode(spelling) : spelling;
    const bytes = [...this.unfinished, ...added];
    this.unfinished = bytes.splice(bytes.length - unfinishedLength(bytes));
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes));
  }

  /** Returns a token's text as it is spaced here, or its bytes if they are no whole text. */
  #spelling(id) {
    const rules = this.#rules;
    let isJoined = this.#isJoined;
    const closedALine = this.#closedALine;
    this.#isJoined = this.#joinsNextIds.has(id);
    this.#closedALine = false;

    if (id === rules.eos_id) {
      this.#inQuotes = false;
      if (closedALine && rules.paired_line_ends) return ""; // This one opens the next line.
      this.#closedALine = true;
    } else if (id === rules.quote_id) {
      if (this.#inQuotes) {
        // A closing quote joins the word before it, and not the next one.
        isJoined = true;
        this.#isJoined = false;
      }
      this.#inQuotes = !this.#inQuotes;
    }

    const spelling = rules.spellings[id];
    if (!isJoined || typeof spelling !== "string") return spelling;
    return rules.joined_spellings[id] ?? spelling.replace(/^ /, "");
  }
}

/** Returns how many bytes at the end of UTF-8 belong to a character that is not yet whole. */
function unfinishedLength(bytes) {
  const start = bytes.findLastIndex((byte) => byte < 0x80 || byte >= 0xc0);
  if (start < 0) return 0;
  // The leading ones of a character's first byte count its bytes.
  const wholeLength = Math.clz32(~bytes[start] << 24);
  const length = bytes.length - start;
  return length < wholeLength ? length : 0;
}
